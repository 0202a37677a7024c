"""Attaches /verify_tokens to each of vLLM's API servers."""

import contextlib
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import REGISTRY
from vllm import SamplingParams, TokensPrompt, envs
from vllm.exceptions import VLLMClientError
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.exceptions import EngineDeadError

from ..asgi import App, Refused
from ..protocol import TARGET_VARIABLE
from ..target.draft_table import replica_of
from ..target.drafts import PackedDrafts
from ..target.endpoint import Endpoint, accepted_keys
from ..target.links import Links, engine_hello
from . import ipc
from .widths import Setup, Widths


class VllmEngine:
    """`target.engine.Engine`, on vLLM's `AsyncLLM`."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._llm = state.engine_client
        self._client = self._llm.engine_core

    @property
    def max_prompt(self) -> int:
        return int(self._llm.model_config.max_model_len - 1)

    def link_changed(self, gateway: str, link: int | None) -> None:
        self._client._ensure_output_queue_task()  # vLLM starts it at the first request
        self._send(ipc.LinkChanged(gateway, link), self._client.engine_ranks_managed)

    def offer(self, gateway: str, drafts: PackedDrafts) -> None:
        self._send(ipc.LinkInput(gateway, drafts), set(map(replica_of, drafts.sequences)))

    def stopping(self) -> bool:
        return bool(self._llm.errored or self._state.server.should_exit)

    async def greedy_choices(self, context: list[int], draft: list[int]) -> list[int]:
        prompt = TokensPrompt(prompt_token_ids=context + draft)
        logprobs = 1 if draft else None
        params = SamplingParams(
            temperature=0, max_tokens=1, prompt_logprobs=logprobs, detokenize=False
        )
        try:
            answers = self._llm.generate(prompt, params, f"spectre-verify-{uuid.uuid4().hex}")
            *_, answer = [answer async for answer in answers]
        except Exception as error:
            status = 400 if isinstance(error, ValueError | VLLMClientError) else 500
            raise Refused(status, "engine_refused", str(error)) from error
        # An entry holds the prompt's own token and the likeliest.
        entries = answer.prompt_logprobs[len(context) :] if draft else []
        choices = [min(entry, key=lambda token: entry[token].rank) for entry in entries]
        return [*choices, *answer.outputs[0].token_ids]

    def _send(self, message: ipc.ToCore, ranks: Iterable[int]) -> None:
        client = self._client
        call = client.client_index, ipc.CALL_ID, "", ipc.encode(message)
        cores = dict(zip(client.engine_ranks_managed, client.core_engines, strict=True))
        with contextlib.suppress(EngineDeadError):  # `stopping` ends the link
            for rank in ranks:
                client._send_input(EngineCoreRequestType.UTILITY, call, cores[rank])


def mount(app: Any, install: Callable[[Callable[..., None], bool], None]) -> None:
    """The app has no engine yet, so the endpoint is made at its first request."""
    build = app.build_middleware_stack

    def with_endpoint() -> App:
        inner: App = build()
        endpoint: App | None = None

        async def serve(scope: Any, receive: Any, send: Any) -> None:
            nonlocal endpoint
            if endpoint is None:
                endpoint = _start(app.state, inner, install) if app.state.engine_client else inner
            await endpoint(scope, receive, send)

        return serve

    app.build_middleware_stack = with_endpoint


def _start(state: Any, app: App, install: Callable[[Callable[..., None], bool], None]) -> App:
    llm, flags = state.engine_client, state.args
    config, engine = llm.vllm_config, VllmEngine(state)
    setup, vocab_size = Setup.of(config), config.model_config.get_vocab_size()
    hello = engine_hello(
        llm.get_tokenizer(), vocab_size, Widths(config).all, setup.local_length, setup.lockstep
    )
    links = Links(hello, engine, REGISTRY)

    def on_reply(process: Callable[..., None], reply: Any, calls: Any) -> None:
        if reply.call_id != ipc.CALL_ID:
            return process(reply, calls)
        if reply.result is None:  # vLLM's own refusal of the call
            return links.fail(f"an engine core was started without {TARGET_VARIABLE}")
        match ipc.from_core.decode(reply.result.result):
            case ipc.LinkOutput(output):
                links.deliver(output)
            case ipc.Fault(cause):
                links.fail(cause)

    has_parser = flags.tool_call_parser or config.structured_outputs_config.reasoning_parser
    install(on_reply, bool(has_parser))
    # vLLM's own check of its keys covers only /v1 and a few other prefixes.
    return Endpoint(app, engine, links, accepted_keys(*flags.api_key or [envs.VLLM_API_KEY]))
