"""A chat reply of SGLang or vLLM, streamed or not: what a client sees of it, and its tokens."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from spectre.gateway.tools.stream import AnswerError, Message

LOWEST_LOGPROB = -20.0  # stands for all below it, and for a masked token's -inf
_AS_ID = re.compile(r"token_id:(\d{1,9})")  # vLLM's, in place of a token's text

T = TypeVar("T")
_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Entry = tuple[float | None, int, str | None]  # a logprob, its token's id, and the token's text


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
    utf8: list[_Byte] | None = field(name="bytes", default=None)

    def text(self) -> str:
        as_id = _AS_ID.fullmatch(self.token)
        return bytes(self.utf8 or ()).decode(errors="replace") if as_id else self.token


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class Meta(Struct):
    """SGLang's `meta_info`."""

    input_top_logprobs: list[list[_Entry] | None] = []
    output_top_logprobs: list[list[_Entry]] = []


class _Choice(Struct):
    message: Message | None = None
    delta: Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    # SGLang
    matched_stop: int | str | None = None
    meta_info: Meta | None = None
    # vLLM
    stop_reason: int | str | None = None
    token_ids: tuple[int, ...] | None = None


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
    prompt_token_ids: tuple[int, ...] | None = None
    error: Any = None


def _events(stream: bytes) -> Iterator[bytes]:
    for line in stream.splitlines():
        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
            yield line[5:]


def decode(data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AnswerError(f"its reply is not as SGLang's or vLLM's: {error}") from None


def parse_reply(data: bytes, *, streamed: bool, logprobs: bool) -> Reply:
    events = [decode(event, _Event) for event in (_events(data) if streamed else [data])]
    for event in events:
        if event.error:
            raise AnswerError(f"error in the stream: {str(event.error)[:300]}")
    choices = [choice for event in events for choice in event.choices or ()]
    last = next((choice for choice in choices if choice.finish_reason), None)
    usages = [event.usage for event in events if event.usage]
    if not (last and usages) or last.finish_reason == "abort":
        raise AnswerError("the reply ended before the answer did")
    prompt, ids = _token_ids(events, choices)

    messages = [message for c in choices if (message := c.message or c.delta)]
    seen = Seen(
        text="".join(message.content or "" for message in messages),
        reasoning="".join(each.reasoning_content or each.reasoning or "" for each in messages),
        tool_calls=_tool_calls(messages, streamed),
        finish_reason=str(last.finish_reason),
        matched_stop=last.stop_reason if last.matched_stop is None else last.matched_stop,
        completion_tokens=usages[-1].completion_tokens,
    )
    entries = [entry for c in choices if c.logprobs for entry in c.logprobs.content or ()]
    scores = [
        Score(
            entry.text(),
            _bounded(entry.logprob),
            tuple(sorted((_bounded(top.logprob) for top in entry.top_logprobs), reverse=True)),
        )
        for entry in entries
    ]
    candidates = [] if streamed else _candidates(last, entries)
    if logprobs and not streamed and not len(ids) == len(scores) == len(candidates):
        raise AnswerError(f"its reply has {len(scores)} logprobs for {len(ids)} tokens")
    return Reply(seen, prompt, ids, streamed, scores if logprobs else None, candidates)


def _token_ids(
    events: list[_Event], choices: list[_Choice]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the prompt and of the answer."""
    if extensions := [event.sglext for event in events if event.sglext]:
        prompt = next((each.input_ids for each in extensions if each.input_ids), None)
        ids = next((each.output_ids[0] for each in extensions if each.output_ids), None)
    else:
        prompt = events[0].prompt_token_ids
        ids = tuple(token for choice in choices for token in choice.token_ids or ())
    if not (prompt and ids):
        raise AnswerError("its reply has no token ids: is it SGLang or vLLM?")
    return prompt, ids


def _candidates(choice: _Choice, entries: list[_Logprob]) -> list[dict[int, float]]:
    if choice.meta_info:
        tops = choice.meta_info.output_top_logprobs
        return [ranked((token, logprob) for logprob, token, _ in top) for top in tops]
    return [
        ranked(
            (int(found[1]), top.logprob)
            for top in entry.top_logprobs
            if (found := _AS_ID.fullmatch(top.token))
        )
        for entry in entries
    ]


def _tool_calls(messages: list[Message], streamed: bool) -> list[tuple[str, str]]:
    calls: dict[int | None, tuple[str, str]] = {}
    for message in messages:
        for place, call in enumerate(message.tool_calls or ()):
            key = call.index if streamed else place
            name, arguments = calls.get(key, ("", ""))
            if piece := call.function:
                calls[key] = name + (piece.name or ""), arguments + (piece.arguments or "")
    return list(calls.values())


def ranked(candidates: Iterable[tuple[int, float | None]]) -> dict[int, float]:
    """Logprobs by id, best first. vLLM lists the chosen token first, whatever its rank."""
    bounded = ((token, _bounded(logprob)) for token, logprob in candidates)
    return dict(sorted(bounded, key=lambda candidate: -candidate[1]))


def _bounded(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None else max(logprob, LOWEST_LOGPROB)
