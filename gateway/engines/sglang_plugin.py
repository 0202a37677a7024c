"""Drafts from an SGLang server with the drafter plugin, which keeps each stream between calls."""

import asyncio
import contextlib
import secrets
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from zlib import crc32

import aiohttp
import numpy as np

from spectre.engine_patches import draft_protocol as wire
from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS, link_key
from spectre.gateway.engines import common
from spectre.gateway.engines.base import DrafterError, DraftSteps
from spectre.gateway.engines.http import DRAFT_TIMEOUT, PROBE_TIMEOUT, REFUSALS, Api, NotOffered
from spectre.gateway.failures.tasks import gather_or_cancel, spawn
from spectre.gateway.speculation.drafts import (
    NO_DRAFT,
    DraftRequest,
    DraftResult,
    Usage,
    valid_prefix,
)

CLOSE_DELAY = 0.2  # seconds that a close waits for a draft call to carry it
DEFAULT_DRAFT_STEPS = 10
CALL_TOKENS = 1 << 17  # of new prompts; the streams after them go in a further call


class Route:
    """The plugin's HTTP route, and the key that opens it."""

    def __init__(self, api: Api) -> None:
        self._api = api

    async def call(self, call: wire.Call, timeout: aiohttp.ClientTimeout) -> wire.Reply:
        api = self._api
        try:
            reply = await api.fetch(wire.PATH, call, wire.Reply, timeout)
        except NotOffered as error:
            # The link key also opens the targets, so only a tail that asks for another key sees it.
            if "answered 401" not in str(error):
                raise
            try:
                key = link_key()
            except ValueError as unusable:
                raise DrafterError(str(unusable)) from None
            if not key or key == api.endpoint.key:
                raise
            api = Api(api.session, replace(api.endpoint, key=key))
            reply = await api.fetch(wire.PATH, call, wire.Reply, timeout)
            self._api = api
        if len(reply.drafts) != len(call.updates):
            counts = f"{len(reply.drafts)} drafts for {len(call.updates)} streams"
            raise DrafterError(f"{wire.PATH} gave {counts}")
        return reply


async def detect(api: Api) -> wire.Reply | None:
    """None unless the plugin is there, is on, speaks our version and takes our key.

    A passing fault says nothing of that, so it is raised.
    """
    try:
        return await Route(api).call(wire.Call(wire.VERSION), PROBE_TIMEOUT)
    except REFUSALS:
        return None


@dataclass(slots=True)
class _Stream:
    """One sequence as the tail holds it, so that a call can carry only the difference."""

    prompt: "array[int]"  # shared with other streams
    salt: str
    name: str = field(default_factory=lambda: secrets.token_urlsafe(16))
    # The tail should hold this prompt, and then the answer's settled tokens.
    held: "array[int]" = field(default_factory=lambda: array("I"))
    held_length: int = 0  # the length of the two together
    checksum: int = 0  # of them
    settled: int | None = None  # None: the prompt is a new one
    length: int = 0  # of the last context; 0 until one has been sent

    def update(self, request: DraftRequest, vocab_size: int) -> wire.Update:
        keep, checksum, start, prompt = self.held_length, self.checksum, self.settled, None
        if start is None or request.settled < start:
            keep, checksum = self._hold_prompt()
            start, prompt = 0, self.prompt[keep:]
        settled = request.answer[start : request.settled]
        new, forks = [*settled, *request.draft], request.forks
        if forks and max([token or 0 for _, token in forks]) >= vocab_size:
            forks = ()
        if new and max(new) >= vocab_size:
            forks = ()  # their places would be off
            settled = common.drop_out_of_vocab(settled, vocab_size)
            new = common.drop_out_of_vocab(new, vocab_size)
        if prompt:
            new[:0] = prompt
        self.settled = request.settled
        self.held_length += len(settled)
        self.checksum = crc32(array("Q", settled), self.checksum)
        self.length = keep + len(new) or 1
        count = request.count if request.count < MAX_DRAFT_TOKENS else MAX_DRAFT_TOKENS
        sampling = request.sampling
        position = request.position if sampling else 0
        if keep:
            return wire.Update(self.name, count, new, keep, checksum, "", sampling, position, forks)
        return wire.Update(self.name, count, new or [0], 0, 0, self.salt, sampling, position, forks)

    def _hold_prompt(self) -> tuple[int, int]:
        """Returns how many of its tokens the tail has already, and their checksum."""
        keep = wire.common_length(self.held, self.prompt)
        ids = np.frombuffer(self.prompt, np.uint32).astype(np.int64)
        self.held = self.prompt
        self.held_length = len(ids)
        self.checksum = crc32(ids.data)
        return keep, crc32(ids[:keep].data)

    def reset(self) -> None:
        """The tail has lost it, so the next call carries the whole context."""
        self.held = array("I")
        self.settled = None


_Job = tuple[int, _Stream, wire.Update]  # with its place among the requests


def _branch(drafted: wire.Tokens) -> DraftResult:
    """The controller cuts it to its count and to the target's vocabulary."""
    return DraftResult(drafted.tokens, drafted.probabilities, drafted.runners_up)


class PluginDrafter:
    """Drafts on one data-parallel rank, and sends only what the tail does not hold yet."""

    def __init__(self, route: Route, vocab_size: int, steps: DraftSteps | None, rank: int) -> None:
        self._route, self._vocab_size, self._rank = route, vocab_size, rank
        self._steps = steps or (lambda: DEFAULT_DRAFT_STEPS)
        self._streams: dict[int, _Stream] = {}
        # A close that is dropped or fails costs little: the tail lets idle streams expire.
        self._closed: deque[str] = deque(maxlen=wire.MAX_STREAMS)
        self._closer: asyncio.Task[None] | None = None

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        secret = common.salt(cache_salt)
        ids = common.intern_prompt(prompt, self._vocab_size)
        if (state := self._streams.get(sequence)) and state.salt == secret:
            state.prompt = ids
            state.settled = None
        else:
            self.close(sequence)
            self._streams[sequence] = _Stream(ids, secret)

    def close(self, sequence: int) -> None:
        if (state := self._streams.pop(sequence, None)) and state.length:
            self._closed.append(state.name)
            if self._closer is None or self._closer.done():
                self._closer = spawn(self._send_closes(), "close draft streams")

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        """What is too much for one call goes in several at once, which share the tail's passes."""
        size = wire.MAX_STREAMS
        parts = [requests[at : at + size] for at in range(0, len(requests), size)]
        return [*chain.from_iterable(await gather_or_cancel(map(self._draft, parts)))]

    async def _draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        results = [NO_DRAFT] * len(requests)
        work = deque(enumerate(requests))
        brief = all(request.brief for request in requests)
        resent = set()
        while jobs := self._next_jobs(work):
            drafts = await self._call([update for _, _, update in jobs], brief)
            for (index, stream, update), draft in zip(jobs, drafts, strict=True):
                if not draft.lost:
                    results[index] = self._result(draft, stream.length, update.count)
                    continue
                stream.reset()
                if index not in resent:
                    resent.add(index)
                    work.append((index, requests[index]))
        return results

    def _next_jobs(self, work: deque[tuple[int, DraftRequest]]) -> list[_Job]:
        """As many as one call should carry, without those whose streams have closed meanwhile."""
        jobs: list[_Job] = []
        tokens = 0
        while work and tokens < CALL_TOKENS:
            index, request = work.popleft()
            if (stream := self._streams.get(request.sequence)) and request.count > 0:
                tokens += len(stream.prompt) if stream.settled is None else 0
                jobs.append((index, stream, stream.update(request, self._vocab_size)))
        return jobs

    def _result(self, draft: wire.Drafted, context: int, count: int) -> DraftResult:
        if not (tokens := valid_prefix(draft.tokens, count, self._vocab_size)):
            return NO_DRAFT
        count = len(tokens)
        usage = Usage(context, draft.cached if draft.cached < context else context, count)
        if len(draft.probabilities) < count:
            return DraftResult(tokens, (), (), False, usage)
        branches = tuple(map(_branch, draft.branches))
        return DraftResult(
            tokens, draft.probabilities[:count], draft.runners_up[:count], False, usage, branches
        )

    async def _call(self, updates: list[wire.Update], brief: bool) -> list[wire.Drafted]:
        steps = max(1, min(self._steps(), wire.MAX_STEPS))
        call = wire.Call(wire.VERSION, updates, self._take_closed(), steps, brief, self._rank)
        return (await self._route.call(call, DRAFT_TIMEOUT)).drafts

    async def _send_closes(self) -> None:
        while self._closed:
            await asyncio.sleep(CLOSE_DELAY)
            if names := self._take_closed():
                call = wire.Call(wire.VERSION, close=names, rank=self._rank)
                with contextlib.suppress(DrafterError):
                    await self._route.call(call, PROBE_TIMEOUT)

    def _take_closed(self) -> list[str]:
        names = list(self._closed)
        self._closed.clear()
        return names
