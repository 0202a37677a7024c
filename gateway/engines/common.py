"""Prepares the context of a draft call, and validates its reply, for every engine."""

import hmac
import secrets
from array import array
from collections.abc import Sequence
from math import exp
from weakref import WeakValueDictionary

import numpy as np

from spectre.gateway.engines.base import Completion, Drafter, DrafterError, Messages
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, Usage

MAX_TOKEN_LENGTH = 256  # characters
MAX_COUNT = 1 << 24  # of tokens or requests; any more is garbage
_SECRET = secrets.token_bytes(16)
_SAMPLED_IDS = 256  # of a prompt, by which an equal one is looked up
_prompts: "WeakValueDictionary[tuple[int, bytes], array[int]]" = WeakValueDictionary()


def salt(tenant: str | None) -> str:
    """Returns a tenant's cache salt. It is secret, or a user could probe the cache for prompts."""
    name = (tenant or "").encode(errors="backslashreplace")
    return hmac.digest(_SECRET, name, "sha256")[:16].hex()


def drop_out_of_vocab(ids: Sequence[int], vocab_size: int) -> list[int]:
    """An id past the tail's embedding table would kill it; the target's may be longer."""
    found = ids.tolist() if isinstance(ids, array) else list(ids)
    return found if not found or max(found) < vocab_size else [i for i in found if i < vocab_size]


def intern_prompt(prompt: Sequence[int], vocab_size: int = 1 << 32) -> "array[int]":
    """Returns the ids within the vocabulary. Equal prompts share one array: never modify it."""
    if isinstance(prompt, array) and prompt.typecode == "I":
        ids, view = prompt, np.frombuffer(prompt, np.uint32)
        if ids and int(view.max()) >= vocab_size:
            ids = array("I", view[view < vocab_size].tobytes())
    else:
        ids = array("I", drop_out_of_vocab(prompt, vocab_size))
    key = len(ids), ids[:: -1 - len(ids) // _SAMPLED_IDS].tobytes()
    earlier = _prompts.get(key)
    if earlier is not None and (earlier is ids or earlier == ids):
        return earlier
    _prompts[key] = ids
    return ids


def draft_result(
    tokens: tuple[int, ...],
    logprobs: Sequence[float | None],
    usage: Usage,
    runners_up: Sequence[tuple[int, float | None]] = (),
) -> DraftResult:
    """Converts an engine's log-probabilities, of its tokens and of its second choices."""
    probabilities = _probabilities([logprob for _, logprob in runners_up], len(tokens))
    seconds = tuple(zip((token for token, _ in runners_up), probabilities, strict=False))
    return DraftResult(tokens, _probabilities(logprobs, len(tokens)), seconds, usage=usage)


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


def clamp_usage(prompt: int | None, cached: int | None, generated: int | None) -> Usage:
    """Replaces a missing or absurd count with 0, so that metrics can add them up."""
    prompt = prompt if prompt and 0 < prompt < MAX_COUNT else 0
    cached = cached if cached and 0 < cached < MAX_COUNT else 0
    generated = generated if generated and 0 < generated < MAX_COUNT else 0
    return Usage(prompt, cached if cached < prompt else prompt, generated)


async def draft_by_sequence(
    drafter: Drafter, requests: Sequence[DraftRequest]
) -> dict[int, DraftResult]:
    """Makes one call to a wrapped drafter, and keys its results by sequence."""
    results = await drafter.draft(requests)
    if len(results) != len(requests):
        raise DrafterError(f"it gave {len(results)} drafts for {len(requests)} requests")
    return {request.sequence: result for request, result in zip(requests, results, strict=True)}


def _probabilities(logprobs: Sequence[float | None], count: int) -> tuple[float, ...]:
    """Returns one probability for each token, or none at all."""
    given = tuple(exp(min(p, 0)) for p in logprobs[:count] if p is not None)
    return given if len(given) == count else ()
