"""A drafter for an engine that takes one request for each sequence, with its whole context."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap

from spectre.gateway.engines.base import NO_DRAFT
from spectre.gateway.engines.common import intern_prompt
from spectre.gateway.engines.json_context import JsonContext
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.tasks import gather_or_cancel

TOKENS_A_TURN = 1 << 17  # of contexts, that are sent before other tasks get a turn


@dataclass(frozen=True, slots=True)
class Call:
    """One sequence's HTTP request."""

    request: DraftRequest
    prompt: "array[int]"
    json: Sequence[bytes]  # the whole context, in pieces
    salt: str


class IdDrafter:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._sequences: dict[int, tuple[array[int], JsonContext]] = {}

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        ids = intern_prompt(prompt, self._vocab_size)
        self._sequences[sequence] = ids, JsonContext(ids, cache_salt, self._vocab_size)

    def close(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        calls = []
        tokens = 0
        for request in requests:
            if request.count > 0 and request.sequence in self._sequences:
                prompt, context = self._sequences[request.sequence]
                call = Call(request, prompt, context.pieces(request), context.salt)
                calls.append((call, tokens // TOKENS_A_TURN))
                tokens += len(prompt)
        results = await gather_or_cancel(starmap(self._generate_after, calls))
        by_sequence = dict(zip((call.request.sequence for call, _ in calls), results, strict=True))
        return [by_sequence.get(request.sequence, NO_DRAFT) for request in requests]

    async def _generate_after(self, call: Call, turns: int) -> DraftResult:
        for _ in range(turns):
            await asyncio.sleep(0)
        if call.request.sequence not in self._sequences:  # closed since, so it must not take a slot
            return NO_DRAFT
        return await self._generate(call)

    async def _generate(self, call: Call) -> DraftResult:
        raise NotImplementedError
