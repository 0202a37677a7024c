"""One chat request to SGLang, streamed or not: what a client sees of it, and its tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.failures.causes import describe
from spectre.gateway.proxy.replica import read_some
from spectre.gateway.tools.stream import AnswerError, Message, error_message

TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=10)
MAX_REPLY = 4 << 20
TOP_LOGPROBS = 5
LOWEST_LOGPROB = -20.0  # stands for all below it, and for a masked token's -inf

T = TypeVar("T")
Body = dict[str, Any]
_Entry = tuple[float | None, int, str | None]  # a logprob, its token's id, and the token's text


class Refused(AnswerError):
    """The server is well, but does not take such a request."""


class Score(NamedTuple):
    """One token's entry in a reply's `logprobs`."""

    token: str
    logprob: float
    top: tuple[float, ...]  # best first


class Seen(NamedTuple):
    """What a client sees, however a stream is cut into events."""

    text: str
    reasoning: str
    tool_calls: list[tuple[str, str]]  # name and arguments
    finish_reason: str
    matched_stop: int | str | None
    completion_tokens: int


@dataclass(frozen=True)
class Reply:
    seen: Seen
    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    streamed: bool
    scores: list[Score] | None  # None: not asked for
    candidates: list[dict[int, float]]  # logprobs by id, best first; a stream has none


class _Logprob(Struct):
    token: str
    logprob: float | None = None
    top_logprobs: "list[_Logprob]" = []


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _Meta(Struct):
    input_top_logprobs: list[list[_Entry] | None] = []
    output_top_logprobs: list[list[_Entry]] = []


class _Choice(Struct):
    message: Message | None = None
    delta: Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    matched_stop: int | str | None = None
    meta_info: _Meta | None = None


class _Usage(Struct):
    completion_tokens: int


class _Ids(Struct):
    input_ids: tuple[int, ...] | None = None
    output_ids: list[tuple[int, ...]] | None = None


class _Event(Struct):
    """Or a whole reply."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    sglext: _Ids | None = None
    error: Any = None


class _Generated(Struct):
    meta_info: _Meta


class Client:
    def __init__(self, session: aiohttp.ClientSession, server: Endpoint, cache_salt: str) -> None:
        self.server = server
        self._session = session
        self._cache_salt = cache_salt  # so that no user's request ever reads KV that ours wrote

    async def settings(self) -> dict[str, Any]:
        return _decode(await self._fetch("/server_info", None, {}), dict[str, Any])

    async def chat(
        self, body: Body, headers: dict[str, str], *, streamed: bool = False, logprobs: bool = True
    ) -> Reply:
        body = body | {
            "cache_salt": self._cache_salt,
            "return_input_ids_in_sglext": True,
            "return_output_ids_in_sglext": True,
        }
        if logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
            body["return_meta_info"] = not streamed
        if streamed:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        data = await self._fetch("/v1/chat/completions", body, headers)
        events = [_decode(event, _Event) for event in (_events(data) if streamed else [data])]
        return _joined(events, streamed, logprobs)

    async def prefill(self, reply: Reply) -> list[dict[int, float]]:
        """The candidates for each token of a reply, from one forward pass over all of it."""
        body = {
            "input_ids": [*reply.prompt, *reply.ids],
            "sampling_params": {"temperature": 0, "max_new_tokens": 1},
            "cache_salt": self._cache_salt,
            "return_logprob": True,
            "logprob_start_len": len(reply.prompt) - 1,
            "top_logprobs_num": TOP_LOGPROBS,
        }
        meta = _decode(await self._fetch("/generate", body, {}), _Generated).meta_info
        # The first entry belongs to the prompt's last token.
        return [_by_id(entries or []) for entries in meta.input_top_logprobs[1:]]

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


def _events(stream: bytes) -> Iterator[bytes]:
    for line in stream.splitlines():
        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
            yield line[5:]


def _decode(data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AnswerError(f"its reply is not as SGLang's: {error}") from None


def _joined(events: list[_Event], streamed: bool, logprobs: bool) -> Reply:
    for event in events:
        if event.error:
            raise AnswerError(f"error in the stream: {str(event.error)[:300]}")
    choices = [choice for event in events for choice in event.choices or ()]
    last = next((choice for choice in choices if choice.finish_reason), None)
    usages = [event.usage for event in events if event.usage]
    if not (last and usages) or last.finish_reason == "abort":
        raise AnswerError("the reply ended before the answer did")
    extensions = [event.sglext for event in events if event.sglext]
    prompt = next((each.input_ids for each in extensions if each.input_ids), None)
    ids = next((each.output_ids[0] for each in extensions if each.output_ids), None)
    if not (prompt and ids):
        raise AnswerError("its reply has no token ids: is it SGLang?")

    messages = [message for c in choices if (message := c.message or c.delta)]
    seen = Seen(
        text="".join(message.content or "" for message in messages),
        reasoning="".join(message.reasoning_content or "" for message in messages),
        tool_calls=_tool_calls(messages, streamed),
        finish_reason=str(last.finish_reason),
        matched_stop=last.matched_stop,
        completion_tokens=usages[-1].completion_tokens,
    )
    scores = [
        Score(
            entry.token,
            _bounded(entry.logprob),
            tuple(_bounded(top.logprob) for top in entry.top_logprobs),
        )
        for choice in choices
        if choice.logprobs
        for entry in choice.logprobs.content or ()
    ]
    candidates = [_by_id(top) for top in (last.meta_info or _Meta()).output_top_logprobs]
    if logprobs and not streamed and not len(ids) == len(scores) == len(candidates):
        raise AnswerError(f"its reply has {len(scores)} logprobs for {len(ids)} tokens")
    return Reply(seen, prompt, ids, streamed, scores if logprobs else None, candidates)


def _tool_calls(messages: list[Message], streamed: bool) -> list[tuple[str, str]]:
    calls: dict[int | None, tuple[str, str]] = {}
    for message in messages:
        for place, call in enumerate(message.tool_calls or ()):
            key = call.index if streamed else place
            name, arguments = calls.get(key, ("", ""))
            if piece := call.function:
                calls[key] = name + (piece.name or ""), arguments + (piece.arguments or "")
    return list(calls.values())


def _by_id(entries: list[_Entry]) -> dict[int, float]:
    return {token: _bounded(logprob) for logprob, token, _ in entries}


def _bounded(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None else max(logprob, LOWEST_LOGPROB)
