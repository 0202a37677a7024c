"""What draft calls have in common on every engine: the context sent, and the reply believed."""

import asyncio
import hmac
import secrets
from array import array
from collections.abc import Awaitable, Iterable, Sequence
from itertools import takewhile
from math import exp
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from spectre.gateway.engines.base import Completion, Messages
from spectre.gateway.speculation.drafts import DraftResult, Usage

MAX_TOKEN_LENGTH = 256  # characters
MAX_COUNT = 1 << 24  # of tokens or requests; any more is garbage
_SECRET = secrets.token_bytes(16)
_SAMPLED_IDS = 256  # of a prompt, by which an equal one is looked up
_prompts: "WeakValueDictionary[tuple[int, bytes], array[int]]" = WeakValueDictionary()

T = TypeVar("T")


def salt(tenant: str | None) -> str:
    """Secret, or the tail's own users could send it, and read a prompt off the cached count."""
    name = (tenant or "").encode(errors="backslashreplace")
    return hmac.digest(_SECRET, name, "sha256")[:16].hex()


def known(ids: Sequence[int], vocab_size: int) -> list[int]:
    """An id past the tail's embedding table would kill it; the target's may be longer."""
    found = ids.tolist() if isinstance(ids, array) else list(ids)
    return found if not found or max(found) < vocab_size else [i for i in found if i < vocab_size]


def shared(prompt: Sequence[int], vocab_size: int = 1 << 32) -> "array[int]":
    """The prompt's known ids. Equal prompts give one array, which must never be modified."""
    if isinstance(prompt, array) and prompt.typecode == "I":
        ids, view = prompt, np.frombuffer(prompt, np.uint32)
        if ids and int(view.max()) >= vocab_size:
            ids = array("I", view[view < vocab_size].tobytes())
    else:
        ids = array("I", known(prompt, vocab_size))
    key = len(ids), ids[:: -1 - len(ids) // _SAMPLED_IDS].tobytes()
    earlier = _prompts.get(key)
    if earlier is not None and (earlier is ids or earlier == ids):
        return earlier
    _prompts[key] = ids
    return ids


def believed(ids: Sequence[int], count: int, vocab_size: int) -> tuple[int, ...]:
    """Cut at the count asked for, and at the first id that is none."""
    tokens = tuple(ids[:count])
    if not tokens or (min(tokens) >= 0 and max(tokens) < vocab_size):
        return tokens
    return tuple(takewhile(lambda token: 0 <= token < vocab_size, tokens))


def guess(
    tokens: tuple[int, ...],
    logprobs: Sequence[float | None],
    usage: Usage,
    runners_up: Sequence[tuple[int, float | None]],
) -> DraftResult:
    chances = _probabilities([logprob for _, logprob in runners_up], len(tokens))
    seconds = tuple(zip((token for token, _ in runners_up), chances, strict=False))
    return DraftResult(
        tokens, _probabilities(logprobs, len(tokens)), usage=usage, runners_up=seconds
    )


def completion(
    text: str, count: int, pieces: Sequence[str], logprobs: Sequence[float | None], usage: Usage
) -> Completion:
    """Pieces count only where they spell the text, which they may not inside a character."""
    spelled = "".join(pieces) == text
    if spelled:
        pieces = pieces[:count]
        text = "".join(pieces)
    if not spelled or len(text) > count * MAX_TOKEN_LENGTH:
        return Completion(text[: count * MAX_TOKEN_LENGTH], usage=usage)
    probabilities = _probabilities(logprobs, len(pieces))
    return Completion(text, tuple(zip(pieces, probabilities, strict=False)), usage)


def chat_body(messages: Messages, thinking: bool | None) -> dict[str, object]:
    """Templates know their switch for reasoning by either of two names."""
    body: dict[str, object] = {"messages": [dict(message) for message in messages]}
    if thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": thinking, "thinking": thinking}
    return body


def counted(prompt: int | None, cached: int | None, generated: int | None) -> Usage:
    """Fit for a counter, whatever the tail said."""
    prompt = prompt if prompt and 0 < prompt < MAX_COUNT else 0
    cached = cached if cached and 0 < cached < MAX_COUNT else 0
    generated = generated if generated and 0 < generated < MAX_COUNT else 0
    return Usage(prompt, cached if cached < prompt else prompt, generated)


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the others."""
    first, *others = calls
    if not others:
        return [await first]
    tasks = [asyncio.ensure_future(call) for call in (first, *others)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _probabilities(logprobs: Sequence[float | None], count: int) -> tuple[float, ...]:
    """One for each token, or none at all."""
    given = tuple(exp(min(p, 0)) for p in logprobs[:count] if p is not None)
    return given if len(given) == count else ()
