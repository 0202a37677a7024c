"""Drafts from an SGLang server with the drafter plugin, which keeps each stream between calls."""

import asyncio
import contextlib
import os
import secrets
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from zlib import crc32

import aiohttp

from spectre.engine_patches import draft_protocol as wire
from spectre.engine_patches.protocol import LINK_KEY_VARIABLE, MAX_DRAFT_TOKENS

from ..endpoint import Endpoint
from .base import DrafterError, EngineFacts, Guess, Request
from .calls import believed, counted, known, salt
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
    # What the tail should hold of the prompt and of the answer's settled tokens.
    fixed: "array[int]" = field(default_factory=lambda: array("q"))
    checksum: int = 0  # of that
    settled: int | None = None  # None: the prompt is a new one
    sent: bool = False
    length: int = 0  # of the last context

    def update(self, request: Request, vocab_size: int) -> wire.Update:
        tokens, start, fixed = request.continuation, self.settled, self.fixed
        keep, checksum, new = len(fixed), self.checksum, []
        if start is None or request.settled < start:
            keep, start = wire.common_length(fixed, self.prompt), 0
            checksum, new = wire.checksum(fixed, keep), self.prompt[keep:].tolist()
            del fixed[keep:]
        new += known(tokens[start : request.settled], vocab_size)
        fixed += (more := array("q", new))
        self.checksum, self.settled, self.sent = crc32(more, checksum), request.settled, True
        if request.settled < len(tokens):
            new += known(tokens[request.settled :], vocab_size)
        self.length, count = keep + len(new) or 1, min(request.count, MAX_DRAFT_TOKENS)
        if keep:
            return wire.Update(self.name, count, new, keep, checksum)
        return wire.Update(self.name, count, new or [0], cache_salt=self.salt)

    def lose(self) -> None:
        self.fixed, self.settled = array("q"), None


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
        secret, ids = salt(cache_salt), array("q", known(prompt, self._vocab_size))
        if (state := self._streams.get(stream)) and state.salt == secret:
            state.prompt, state.settled = ids, None
        else:
            self.close(stream)
            self._streams[stream] = _Stream(ids, secret)

    def close(self, stream: int) -> None:
        if (state := self._streams.pop(stream, None)) and state.sent:
            self._closed.append(state.name)
            if self._closer is None or self._closer.done():
                self._closer = asyncio.get_running_loop().create_task(self._send_closes())

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        guesses, streams, size = [Guess(())] * len(requests), self._streams, self._vocab_size
        work = [
            (index, request, stream)
            for index, request in enumerate(requests)
            if (stream := streams.get(request.stream)) and request.count > 0
        ]
        brief = all(request.brief for request in requests)
        for _ in range(2):  # the second time for streams that the tail has lost
            updates, lost = [stream.update(request, size) for _, request, stream in work], []
            for job, draft in zip(work, await self._call(updates, brief), strict=True):
                index, request, stream = job
                if not draft.lost:
                    guesses[index] = self._guess(draft, stream.length, request.count)
                elif streams.get(request.stream) is stream:
                    stream.lose()
                    lost.append(job)
            work = lost
        return guesses

    def _guess(self, draft: wire.Drafted, context: int, count: int) -> Guess:
        tokens = believed(draft.tokens, count, self._vocab_size)
        usage = counted(context if tokens else 0, draft.cached, len(tokens))
        if len(draft.probabilities) < len(tokens):
            return Guess(tokens, (), False, usage)
        chances = tuple(min(max(p, 0.0), 1.0) for p in draft.probabilities[: len(tokens)])
        return Guess(tokens, chances, False, usage, tuple(draft.runners_up[: len(tokens)]))

    async def _call(self, updates: list[wire.Update], brief: bool) -> list[wire.Drafted]:
        drafts = []
        for first in range(0, len(updates), wire.MAX_STREAMS):
            some = updates[first : first + wire.MAX_STREAMS]
            steps = max(1, min(self.draft_steps, wire.MAX_STEPS))
            call = wire.Call(wire.VERSION, some, self._take_closed(), steps, brief)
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
