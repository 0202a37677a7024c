"""Attaches /verify_tokens to SGLang's HTTP process."""

import signal
from typing import Any

from sglang.srt.entrypoints.http_server import app
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_serving
from sglang.utils import TypeBasedDispatcher

from ..asgi import Refused
from ..target.drafts import PackedDrafts
from ..target.endpoint import Endpoint, accepted_keys
from ..target.links import Links, engine_hello
from . import ipc
from .widths import in_lockstep, local_length, verify_widths


class SglangEngine:
    """`target.engine.Engine`, on SGLang's tokenizer manager."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @property
    def max_prompt(self) -> int:
        return int(self._manager.max_req_input_len - 1)  # --allow-auto-truncate would cut more

    def link_changed(self, gateway: str, link: int | None) -> None:
        self._manager.auto_create_handle_loop()  # SGLang starts it at the first request
        self._manager._dispatch_to_scheduler(ipc.LinkChanged(gateway=gateway, link=link))

    def offer(self, gateway: str, drafts: PackedDrafts) -> None:
        self._manager._dispatch_to_scheduler(ipc.LinkInput(gateway=gateway, drafts=drafts))

    def stopping(self) -> bool:
        # uvicorn's SIGINT handler is a method of the server, which nothing else gives access to.
        server = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
        drained = self._manager.gracefully_exit and not self._manager.rid_to_state
        return bool(drained or getattr(server, "should_exit", False))

    async def greedy_choices(self, context: list[int], draft: list[int]) -> list[int]:
        prefill = GenerateReqInput(
            input_ids=context + draft,
            sampling_params={"temperature": 0, "max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=len(context) - 1,
            top_logprobs_num=1,
        )
        try:
            (answer,) = [answer async for answer in self._manager.generate_request(prefill)]
        except Exception as error:
            status = 400 if isinstance(error, ValueError) else getattr(error, "status_code", 500)
            raise Refused(status, "engine_refused", str(error)) from error
        # The first entry belongs to the context's last token. An entry is [(logprob, id, text)].
        choices = [top[0][1] for top in answer["meta_info"]["input_top_logprobs"][1:]]
        return [*choices, *answer["output_ids"]]


def mount(manager: Any) -> None:
    model_config = manager.model_config
    hello = engine_hello(
        manager.tokenizer,
        model_config.vocab_size,
        verify_widths(model_config),
        local_length(),
        in_lockstep(),
    )
    engine = SglangEngine(manager)
    links = Links(hello, engine)
    manager._result_dispatcher += TypeBasedDispatcher(
        [
            (ipc.LinkOutput, lambda message: links.deliver(message.output)),
            (ipc.Fault, lambda fault: links.fail(fault.cause)),
        ]
    )
    keys = accepted_keys(get_serving().api_key)
    build = app.build_middleware_stack
    app.build_middleware_stack = lambda: Endpoint(build(), engine, links, keys)
