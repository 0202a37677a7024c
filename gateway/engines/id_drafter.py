"""Drafters for stock engines, which are sent a sequence's whole context with every call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from spectre.gateway.engines.json_context import JsonContext
from spectre.gateway.failures.tasks import gather_or_cancel
from spectre.gateway.speculation.drafts import NO_DRAFT, DraftRequest, DraftResult

TOKENS_A_TURN = 1 << 17  # of contexts, that are sent before other tasks get a turn

Batch = list[tuple[DraftRequest, JsonContext]]
DraftBatch = Callable[[Batch], Awaitable[list[DraftResult]]]
DraftOne = Callable[[DraftRequest, JsonContext], Awaitable[DraftResult]]


class IdDrafter:
    def __init__(self, vocab_size: int, generate: DraftBatch) -> None:
        self._vocab_size = vocab_size
        self._generate = generate
        self._contexts: dict[int, JsonContext] = {}

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._contexts[sequence] = JsonContext(prompt, cache_salt, self._vocab_size)

    def close(self, sequence: int) -> None:
        self._contexts.pop(sequence, None)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        contexts = self._contexts
        sent = [r for r in requests if r.count > 0 and r.sequence in contexts]
        results = await self._generate([(r, contexts[r.sequence]) for r in sent]) if sent else []
        by_sequence = {r.sequence: result for r, result in zip(sent, results, strict=True)}
        return [by_sequence.get(request.sequence, NO_DRAFT) for request in requests]


class UnbatchedDrafter(IdDrafter):
    """Makes one HTTP request for each sequence."""

    def __init__(self, vocab_size: int, generate_one: DraftOne) -> None:
        super().__init__(vocab_size, self._generate_each)
        self._generate_one = generate_one

    async def _generate_each(self, batch: Batch) -> list[DraftResult]:
        calls = []
        tokens = 0
        for request, context in batch:
            calls.append(self._generate_after(tokens // TOKENS_A_TURN, request, context))
            tokens += len(context.prompt.ids)
        return await gather_or_cancel(calls)

    async def _generate_after(
        self, turns: int, request: DraftRequest, context: JsonContext
    ) -> DraftResult:
        for _ in range(turns):
            await asyncio.sleep(0)
        if request.sequence not in self._contexts:  # closed since, so it must not take a slot
            return NO_DRAFT
        return await self._generate_one(request, context)
