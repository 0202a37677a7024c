"""One streamed chat answer, timed as a client sees it."""

import os
import time
from collections.abc import Callable
from heapq import nlargest
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.vllm_metrics import RequestMetrics
from spectre.gateway.tools.terminal import ToolError

DRAFTS_OFF = {"x-spectre": "off"}
KEY_VARIABLE = "SPECTRE_API_KEY"
SILENCE_SECONDS = 900  # a CPU needs minutes to prefill a wave of long prompts
MAX_EVENT_BYTES = 4 << 20


class AnswerError(Exception):
    """The request failed, or its stream cannot be measured."""


class Arrival(Struct, frozen=True):
    seconds: float  # since the request was sent
    tokens: int  # so far, by the engine's count
    text: str  # new


class Answer(Struct, frozen=True):
    arrivals: tuple[Arrival, ...]
    prompt_tokens: int
    stepwise: bool  # False: the engine gave only a total, so only the two ends are known
    ids: tuple[int, ...] = ()  # if the request asked for them
    counted_steps: int = 0  # of decoding, by a speculating engine's count

    @property
    def text(self) -> str:
        return "".join(arrival.text for arrival in self.arrivals)

    @property
    def tokens(self) -> int:
        return self.arrivals[-1].tokens

    @property
    def seconds(self) -> float:
        return self.arrivals[-1].seconds

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0].seconds

    @property
    def decode_tokens(self) -> int:
        return self.tokens - self.arrivals[0].tokens

    @property
    def decode_seconds(self) -> float:
        return self.seconds - self.first_token_seconds

    def step_counts(self) -> tuple[int, int]:
        """Decoded tokens and their steps. The engine's count holds even if it merged events."""
        if self.counted_steps:
            return self.tokens - 1, self.counted_steps
        steps = self.steps()
        return sum(tokens for tokens, _ in steps), len(steps)

    def steps(self) -> list[tuple[int, float]]:
        """Tokens and seconds of each arrival after the first."""
        pairs = pairwise(self.arrivals if self.stepwise else ())
        return [(b.tokens - a.tokens, b.seconds - a.seconds) for a, b in pairs]


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function | None = None
    index: int | None = None


class Message(Struct):
    """An assistant's message, or one delta of it."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def text(self) -> str:
        parts = [self.reasoning_content or self.reasoning, self.content]
        for call in self.tool_calls or ():
            parts += [call.function.name, call.function.arguments] if call.function else []
        return "".join(filter(None, parts))


class _Choice(Struct):
    delta: Message | None = None
    finish_reason: str | None = None
    token_ids: tuple[int, ...] | None = None  # vLLM's


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Speculation(Struct):
    spec_verify_ct: int = 0


class _Extension(Struct):
    output_ids: list[tuple[int, ...]] | None = None
    spec_tokens_details: _Speculation | list[_Speculation] | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    sglext: _Extension | None = None
    metrics: RequestMetrics | None = None


class Recording:
    """Events in, an answer out."""

    def __init__(self, show: Callable[[str], None] | None = None) -> None:
        self._show = show
        self._ids: tuple[int, ...] = ()
        self._arrivals: list[Arrival] = []
        self._text: list[str] = []  # since the last arrival
        self._first_text: float | None = None
        self._prompt_tokens = 0
        self._steps = 0  # of decoding, where the engine says
        self._finished = False

    def add(self, seconds: float, event: bytes) -> None:
        try:
            chunk = msgspec.json.decode(event, type=_Chunk)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise AnswerError(f"an event is not a chat completion chunk: {error}") from None
        if chunk.error:
            raise AnswerError(f"error in the stream: {error_message(event)}")
        for choice in chunk.choices or ():
            if choice.finish_reason in ("abort", "error"):
                raise AnswerError(f"the engine ended the answer with '{choice.finish_reason}'")
            self._finished |= choice.finish_reason is not None
            self._ids += choice.token_ids or ()
            if choice.delta and (text := choice.delta.text()):
                self._text.append(text)
                self._first_text = seconds if self._first_text is None else self._first_text
                if self._show:
                    self._show(text)
        if chunk.sglext and chunk.sglext.output_ids:
            self._ids = chunk.sglext.output_ids[0]
        if chunk.sglext and isinstance(details := chunk.sglext.spec_tokens_details, _Speculation):
            self._steps = details.spec_verify_ct
        if chunk.usage:
            self._prompt_tokens = chunk.usage.prompt_tokens or self._prompt_tokens
            tokens = chunk.usage.completion_tokens or 0
            if tokens > (self._arrivals[-1].tokens if self._arrivals else 0):
                self._arrivals.append(Arrival(seconds, tokens, "".join(self._text)))
                self._text.clear()
            if chunk.metrics and (counts := chunk.metrics.speculative_decoding):
                self._steps = counts.steps(tokens)

    def answer(self) -> Answer:
        if not self._finished:
            raise AnswerError("the stream ended before the answer did")
        if not self._arrivals:
            raise AnswerError("the server counted no tokens: it has to honour stream_options")
        *earlier, last = self._arrivals
        last = Arrival(last.seconds, last.tokens, last.text + "".join(self._text))
        if not earlier and self._first_text is not None and self._first_text < last.seconds:
            first = Arrival(self._first_text, 1, "")
            return Answer((first, last), self._prompt_tokens, stepwise=False, ids=self._ids)
        arrivals = _by_step([*earlier, last], self._steps) if self._steps else (*earlier, last)
        return Answer(
            arrivals, self._prompt_tokens, stepwise=True, ids=self._ids, counted_steps=self._steps
        )


def _by_step(events: list[Arrival], steps: int) -> tuple[Arrival, ...]:
    """A step's tokens come in a burst of events, so the longest pauses lie between steps."""
    inner = range(2, len(events))  # the first event is the prefill's
    longest = nlargest(steps - 1, inner, key=lambda at: events[at].seconds - events[at - 1].seconds)
    bursts = (events[a:b] for a, b in pairwise(sorted({0, 1, *longest, len(events)})))
    return tuple(
        Arrival(burst[-1].seconds, burst[-1].tokens, "".join(event.text for event in burst))
        for burst in bursts
    )


def api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if key and not (key.isascii() and key.isprintable()):
        raise ToolError(f"{KEY_VARIABLE} holds characters that a header cannot carry")
    return key


def client() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A connection per request: none is stale, and every side pays the same for it.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=SILENCE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=MAX_EVENT_BYTES // 2,  # aiohttp allows a line of twice this
    )


async def ask(
    session: aiohttp.ClientSession,
    server: Endpoint,
    body: dict[str, Any],
    *,
    drafts: bool = True,
    show: Callable[[str], None] | None = None,
) -> Answer:
    usage = {"include_usage": True, "continuous_usage_stats": True}
    recording = Recording(show)
    sent = time.perf_counter()
    try:
        async with session.post(
            f"{server.url}/v1/chat/completions",
            json=body
            | {"stream": True, "stream_options": usage, "return_spec_tokens_details": True},
            **server.options({"Accept-Encoding": "identity"} | ({} if drafts else DRAFTS_OFF)),
        ) as response:
            if response.status != 200:
                reason = error_message(await response.content.read(1 << 16))
                raise AnswerError(f"HTTP {response.status}: {reason}")
            if response.content_type != "text/event-stream":
                raise AnswerError(f"expected an event stream, got {response.content_type}")
            async for line in response.content:
                if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                    recording.add(time.perf_counter() - sent, event)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise AnswerError(f"{type(error).__name__}: {str(error)[:300]}") from None
    return recording.answer()


def error_message(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = body.decode(errors="replace")
    for key in ("error", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return " ".join(str(found).split())[:300]
