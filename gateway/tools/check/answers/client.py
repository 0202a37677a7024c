"""Chat requests to SGLang or vLLM, which each have their own way to give token ids."""

from typing import Any

import aiohttp
from msgspec import Struct

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import vllm
from spectre.gateway.failures.causes import describe
from spectre.gateway.proxy.replica import read_some
from spectre.gateway.tools.check.answers.reply import Meta, Reply, decode, parse_reply, ranked
from spectre.gateway.tools.stream import AnswerError, error_message

TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=10)
MAX_REPLY = 4 << 20
TOP_LOGPROBS = 5

Body = dict[str, Any]


class Refused(AnswerError):
    """The server is well, but does not take such a request."""


class _Generated(Struct):
    meta_info: Meta


class _Candidate(Struct):
    logprob: float | None = None


class _Prefilled(Struct):
    prompt_logprobs: list[dict[int, _Candidate] | None]


class _Completion(Struct):
    choices: tuple[_Prefilled]


class Client:
    def __init__(self, session: aiohttp.ClientSession, server: Endpoint, cache_salt: str) -> None:
        self.server = server
        self.is_vllm = False
        self.settings: dict[str, Any] = {}  # SGLang's; vLLM does not show its own
        self._session = session
        self._cache_salt = cache_salt  # so that no user's request ever reads KV that ours wrote

    @property
    def engine(self) -> str:
        return "vLLM" if self.is_vllm else "SGLang"

    async def identify(self) -> None:
        """Comes before any other request."""
        self.is_vllm = vllm.is_vllm(decode(await self._fetch("/v1/models", None, {}), Body))
        if not self.is_vllm:
            self.settings = decode(await self._fetch("/server_info", None, {}), Body)

    async def chat(
        self, body: Body, headers: dict[str, str], *, streamed: bool = False, logprobs: bool = True
    ) -> Reply:
        body = body | {"cache_salt": self._cache_salt}
        if self.is_vllm:
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        else:
            body |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
            body["return_meta_info"] = logprobs and not streamed
        if logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        data = await self._fetch("/v1/chat/completions", body, headers)
        return parse_reply(data, streamed=streamed, logprobs=logprobs)

    async def prefill(self, reply: Reply) -> list[dict[int, float]]:
        """The candidates for each token of a reply, from one forward pass over all of it."""
        return await (self._prefill_vllm if self.is_vllm else self._prefill_sglang)(reply)

    async def _prefill_sglang(self, reply: Reply) -> list[dict[int, float]]:
        body = {
            "input_ids": [*reply.prompt, *reply.ids],
            "sampling_params": {"temperature": 0, "max_new_tokens": 1},
            "cache_salt": self._cache_salt,
            "return_logprob": True,
            "logprob_start_len": len(reply.prompt) - 1,
            "top_logprobs_num": TOP_LOGPROBS,
        }
        meta = decode(await self._fetch("/generate", body, {}), _Generated).meta_info
        # The first entry belongs to the prompt's last token.
        return [
            ranked((token, logprob) for logprob, token, _ in entries or ())
            for entries in meta.input_top_logprobs[1:]
        ]

    async def _prefill_vllm(self, reply: Reply) -> list[dict[int, float]]:
        body = {
            "prompt": [*reply.prompt, *reply.ids],
            "temperature": 0,
            "max_tokens": 1,
            "cache_salt": self._cache_salt,
            "prompt_logprobs": TOP_LOGPROBS,
        }
        [choice] = decode(await self._fetch("/v1/completions", body, {}), _Completion).choices
        return [
            ranked((token, each.logprob) for token, each in (entries or {}).items())
            for entries in choice.prompt_logprobs[len(reply.prompt) :]
        ]

    async def _fetch(self, path: str, body: Body | None, headers: dict[str, str]) -> bytes:
        method = "GET" if body is None else "POST"
        options = self.server.options(headers)
        options.update(json=body, timeout=TIMEOUT)
        try:
            async with self._session.request(method, self.server.url + path, **options) as response:
                data = await read_some(response, MAX_REPLY)
        except (aiohttp.ClientError, OSError) as error:
            raise AnswerError(f"{path} failed: {describe(error)}") from None
        if response.status != 200:
            kind = Refused if response.status == 400 else AnswerError
            raise kind(f"{path} answered {response.status}: {error_message(data)}")
        return data
