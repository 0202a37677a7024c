"""Drafts from an SGLang server with the drafter plugin, which keeps each stream between calls."""

import asyncio
import contextlib
import os
import secrets
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import aiohttp

from spectre.engine_patches import draft_protocol as wire
from spectre.engine_patches.protocol import LINK_KEY_VARIABLE, MAX_DRAFT_TOKENS

from ..endpoint import Endpoint
from .base import DrafterError, EngineFacts, Guess, Request
from .calls import counted, salt
from .http import DRAFT_TIMEOUT, PROBE_TIMEOUT, NotOffered, fetch

CLOSE_DELAY = 0.2  # seconds that a close waits for a draft call to carry it


class _Route:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self._session, self._endpoint = session, endpoint

    async def call(self, call: wire.Call, timeout: aiohttp.ClientTimeout) -> list[wire.Drafted]:
        endpoint = self._endpoint
        try:
            reply = await fetch(self._session, endpoint, wire.PATH, call, wire.Reply, timeout)
        except NotOffered as error:
            # The link key also opens the targets, so only a tail that asks for another key sees it.
            key = os.environ.get(LINK_KEY_VARIABLE)
            if not key or key == endpoint.key or "answered 401" not in str(error):
                raise
            endpoint = replace(endpoint, key=key)
            reply = await fetch(self._session, endpoint, wire.PATH, call, wire.Reply, timeout)
            self._endpoint = endpoint
        if len(reply.drafts) != len(call.updates):
            counts = f"{len(reply.drafts)} drafts for {len(call.updates)} streams"
            raise DrafterError(f"{wire.PATH} gave {counts}")
        return reply.drafts


async def detect(session: aiohttp.ClientSession, endpoint: Endpoint) -> bool:
    """Whether the plugin is there, is on, speaks our version and takes our key."""
    try:
        await _Route(session, endpoint).call(wire.Call(wire.VERSION), PROBE_TIMEOUT)
    except DrafterError:
        return False
    return True


@dataclass(slots=True)
class _Stream:
    prompt: "array[int]"
    salt: str
    name: str = field(default_factory=lambda: secrets.token_urlsafe(16))
    sent: "array[int]" = field(default_factory=lambda: array("q"))  # what the tail should hold

    def update(self, context: "array[int]", count: int, keep: int) -> wire.Update:
        self.sent = context
        tokens, checksum = context[keep:].tolist(), wire.checksum(context, keep)
        return wire.Update(self.name, count, tokens, keep, checksum, "" if keep else self.salt)


class StreamDrafter:
    draft_steps: int = 10

    def __init__(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, facts: EngineFacts
    ) -> None:
        self._route, self._vocab_size = _Route(session, endpoint), facts.vocab_size
        self._streams: dict[int, _Stream] = {}
        # A close that is dropped or fails costs little: the tail lets idle streams expire.
        self._closed: deque[str] = deque(maxlen=wire.MAX_STREAMS)
        self._closer: asyncio.Task[None] | None = None

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        secret = salt(cache_salt)
        if (known := self._streams.get(stream)) and known.salt == secret:
            known.prompt = self._known(prompt)
        else:
            self.close(stream)
            self._streams[stream] = _Stream(self._known(prompt), secret)

    def close(self, stream: int) -> None:
        if (known := self._streams.pop(stream, None)) and known.sent:
            self._closed.append(known.name)
            if self._closer is None or self._closer.done():
                self._closer = asyncio.get_running_loop().create_task(self._send_closes())

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        guesses = [Guess(())] * len(requests)
        work = {}
        for index, request in enumerate(requests):
            if (stream := self._streams.get(request.stream)) and request.count > 0:
                context = (stream.prompt + self._known(request.continuation)) or array("q", [0])
                work[index] = stream, context, min(request.count, MAX_DRAFT_TOKENS)
        for whole in (False, True):  # the second time for streams that the tail has lost
            updates = {
                index: stream.update(
                    context, count, 0 if whole else wire.common_length(stream.sent, context)
                )
                for index, (stream, context, count) in work.items()
            }
            for index, draft in zip(updates, await self._call([*updates.values()]), strict=True):
                stream, context, count = work[index]
                if not draft.lost:
                    guesses[index] = self._guess(draft, len(context), count)
                if not draft.lost or self._streams.get(requests[index].stream) is not stream:
                    del work[index]
        return guesses

    def _guess(self, draft: wire.Drafted, context: int, count: int) -> Guess:
        tokens = tuple(takewhile(lambda token: token < self._vocab_size, draft.tokens[:count]))
        chances = tuple(min(max(p, 0.0), 1.0) for p in draft.probabilities[: len(tokens)])
        usage = counted(context if tokens else 0, draft.cached, len(tokens))
        chances = chances if len(chances) == len(tokens) else ()
        return Guess(
            tokens, chances, usage=usage, runners_up=tuple(draft.runners_up[: len(tokens)])
        )

    async def _call(self, updates: list[wire.Update]) -> list[wire.Drafted]:
        drafts = []
        for first in range(0, len(updates), wire.MAX_STREAMS):
            some = updates[first : first + wire.MAX_STREAMS]
            steps = max(1, min(self.draft_steps, wire.MAX_STEPS))
            call = wire.Call(wire.VERSION, some, self._take_closed(), steps)
            drafts += await self._route.call(call, DRAFT_TIMEOUT)
        return drafts

    async def _send_closes(self) -> None:
        while self._closed:
            await asyncio.sleep(CLOSE_DELAY)
            if names := self._take_closed():
                with contextlib.suppress(DrafterError, RuntimeError):  # that: the session is closed
                    await self._route.call(wire.Call(wire.VERSION, close=names), PROBE_TIMEOUT)

    def _take_closed(self) -> list[str]:
        names = list(self._closed)
        self._closed.clear()
        return names

    def _known(self, ids: Sequence[int]) -> "array[int]":
        """The target's embedding table may be longer than the tail's."""
        size = self._vocab_size
        return array("q", ids if max(ids, default=0) < size else [i for i in ids if i < size])
