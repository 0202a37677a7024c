"""Drafts from a stock SGLang server, through /generate with token ids."""

import secrets
from collections.abc import Sequence
from math import exp
from typing import Any, TypeVar

import aiohttp
import msgspec

from spectre.engine_patches import protocol

from ..endpoint import Endpoint
from .base import DRAFT_PRIORITY, DrafterError, DraftRejected, EngineFacts, Guess, Request

PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
DRAFT_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)  # a first call holds the prefill
MAX_REPLY = 16 << 20
MAX_VOCABULARY = 1 << 21
# Secret, or the tail's own users could send the same salt, and read a target's prompts off the
# count of cached tokens.
_SALT = secrets.token_urlsafe(12)

T = TypeVar("T")


class _Meta(msgspec.Struct, frozen=True):
    output_token_logprobs: tuple[tuple[float | None, int, str | None], ...] = ()


class _Generated(msgspec.Struct):
    output_ids: tuple[int, ...]
    meta_info: _Meta = _Meta()

    def guess(self) -> Guess:
        logprobs = [entry[0] for entry in self.meta_info.output_token_logprobs]
        return Guess(self.output_ids, tuple(exp(min(p, 0)) for p in logprobs if p is not None))


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Texts(msgspec.Struct):
    text: list[str]


class SglangDrafter:
    def __init__(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, facts: EngineFacts
    ) -> None:
        self._session, self._endpoint, self._facts = session, endpoint, facts
        self._streams: dict[int, tuple[list[int], str]] = {}
        # The tag is ignored where priorities are off, unless the server is set to refuse it.
        self._priority: dict[str, int] = {}
        if facts.settings.get("enable_priority_scheduling"):
            reversed_order = facts.settings.get("schedule_low_priority_values_first")
            self._priority["priority"] = -DRAFT_PRIORITY if reversed_order else DRAFT_PRIORITY
        elif not facts.settings.get("abort_on_priority_when_disabled"):
            self._priority["priority"] = DRAFT_PRIORITY

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._streams[stream] = self._known(prompt), f"{_SALT}:{cache_salt or ''}"

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        streams = [self._streams[request.stream] for request in requests]
        body = {
            "input_ids": [
                (prompt + self._known(request.continuation)) or [0]
                for (prompt, _), request in zip(streams, requests, strict=True)
            ],
            "cache_salt": [salt for _, salt in streams],
            "sampling_params": [
                {"temperature": 0, "max_new_tokens": request.count, "ignore_eos": True}
                for request in requests
            ],
            "return_logprob": True,
            **self._priority,
        }
        replies = await _fetch(
            self._session, self._endpoint, "/generate", body, list[_Generated], DRAFT_TIMEOUT
        )
        if len(replies) != len(requests):
            raise DrafterError(f"/generate gave {len(replies)} answers to {len(requests)} prompts")
        return [reply.guess() for reply in replies]

    def _known(self, ids: Sequence[int]) -> list[int]:
        """An id past the tail's embedding table would kill it; the target's may be longer."""
        size = self._facts.vocab_size
        return list(ids) if max(ids, default=0) < size else [i for i in ids if i < size]


async def probe_fingerprint(session: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    body = {"prompt": protocol.FINGERPRINT_TEXT, "add_special_tokens": False}
    return protocol.fingerprint(
        (await _fetch(session, endpoint, "/tokenize", body, _Tokens)).tokens
    )


async def probe_engine(session: aiohttp.ClientSession, endpoint: Endpoint) -> EngineFacts:
    settings = await _fetch(session, endpoint, "/server_info", None, dict[str, Any])
    window = settings.get("max_req_input_len")
    if not isinstance(window, int) or window < 1:
        raise DrafterError("/server_info gives no max_req_input_len: is this an SGLang engine?")
    fingerprint = await probe_fingerprint(session, endpoint)
    return EngineFacts(fingerprint, await _vocab_size(session, endpoint), window, settings)


async def _vocab_size(session: aiohttp.ClientSession, endpoint: Endpoint) -> int:
    """No route states it, but an id past the end decodes to nothing, or to an error."""

    async def exists(first: int) -> bool:
        # Some ids inside a vocabulary have no text either, so this looks at a few.
        body = {"tokens": [[first + i] for i in range(8)], "skip_special_tokens": False}
        try:
            return any((await _fetch(session, endpoint, "/detokenize", body, _Texts)).text)
        except DraftRejected:
            return False

    low, high = 0, MAX_VOCABULARY
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await exists(middle) else (low, middle)
    return high


async def _fetch(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    path: str,
    body: object,
    shape: type[T],
    timeout: aiohttp.ClientTimeout = PROBE_TIMEOUT,
) -> T:
    method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
    options = endpoint.options({"Content-Type": "application/json"})
    try:
        async with session.request(
            method, endpoint.url + path, data=data, timeout=timeout, **options
        ) as response:
            if response.status == 400:
                raise DraftRejected(f"{path} answered 400")
            if response.status in (401, 403):
                raise DrafterError(f"{path} answered {response.status}: set this model's key")
            if response.status != 200:
                raise DrafterError(f"{path} answered {response.status}")
            reply = bytearray()
            async for chunk in response.content.iter_any():
                reply += chunk
                if len(reply) > MAX_REPLY:
                    raise DrafterError(f"{path} answered with over {MAX_REPLY} bytes")
        return msgspec.json.decode(reply, type=shape)
    except TimeoutError:
        raise DrafterError(f"{path} gave no answer in time") from None
    except (aiohttp.ClientError, OSError) as error:
        raise DrafterError(f"{path} cannot be reached: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DrafterError(f"{path} did not answer as SGLang does: {error}") from None
