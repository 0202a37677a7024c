"""Keeps any context inside a tail's window, as the answer grows."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from spectre.compression.head_tail import HEAD_SHARE
from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.common import intern_prompt
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult

# How much of the window a context fills after a cut. The rest is for the answer: each further
# cut costs the tail a prefill.
FILL = 0.75


@dataclass(slots=True)
class _State:
    prompt: "array[int]"
    cache_salt: str | None
    folded: int = 0  # tokens of the continuation that have become part of `prompt`


class Windowed:
    def __init__(self, drafter: Drafter, window: int) -> None:
        self._drafter, self._window = drafter, window
        self._sequences: dict[int, _State] = {}
        self._cuts = 0

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        ids = intern_prompt(prompt)
        if len(ids) >= self._window:
            ids = self._cut(ids)
        self._sequences[sequence] = _State(ids, cache_salt)
        self._drafter.open(sequence, ids, cache_salt)

    def close(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)
        self._drafter.close(sequence)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        fitted = list(requests)
        cuts = self._cuts
        for at, request in enumerate(requests):
            before = self._cuts
            fitted[at] = self._fit(request)
            if self._cuts != before:  # a request's samples all reach the window together
                await asyncio.sleep(0)
        if self._cuts != cuts:  # a sequence may have been opened anew meanwhile
            fitted = [self._fit(request) for request in requests]
        return await self._drafter.draft(fitted)

    def _cut(self, ids: "array[int]") -> "array[int]":
        """Drops the middle."""
        self._cuts += 1
        kept = min(len(ids), int(self._window * FILL))
        head = int(kept * HEAD_SHARE)
        return intern_prompt(ids[:head] + ids[len(ids) - (kept - head) :])

    def _fit(self, request: DraftRequest) -> DraftRequest:
        state = self._sequences.get(request.sequence)
        needed = request.length + 16 * request.count
        if state is None or (not state.folded and len(state.prompt) + needed < self._window):
            return request
        whole = request.continuation
        count = min(request.count, max(1, self._window // 16))
        if len(state.prompt) + len(whole) - state.folded + count >= self._window:
            # The newest tokens may be drafts that a rollback takes back, so they stay outside.
            unsettled = min(len(whole) - state.folded, self._window // 8)
            settled = whole[state.folded : len(whole) - unsettled]
            state.prompt = self._cut(state.prompt + array("I", settled))
            state.folded += len(settled)
            self._drafter.open(request.sequence, state.prompt, state.cache_salt)
        fixed = max(0, request.settled - state.folded)
        rest = whole[state.folded :]
        return replace(request, answer=rest, settled=fixed, draft=rest[fixed:], count=count)
