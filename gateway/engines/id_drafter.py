"""A drafter for an engine that takes one request for each stream, with its whole context."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap

from spectre.gateway.engines.common import believed, guess, shared, together
from spectre.gateway.engines.json_context import JsonContext
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, Usage

TOKENS_A_TURN = 1 << 17  # of contexts, that are sent before other tasks get a turn


@dataclass(frozen=True, slots=True)
class Call:
    request: DraftRequest
    prompt: "array[int]"
    json: Sequence[bytes]  # the whole context, in pieces
    salt: str


class IdDrafter:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._streams: dict[int, tuple[array[int], JsonContext]] = {}

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        ids = shared(prompt, self._vocab_size)
        self._streams[stream] = ids, JsonContext(ids, cache_salt, self._vocab_size)

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        calls, tokens = [], 0
        for request in requests:
            if request.count > 0 and request.sequence in self._streams:
                prompt, context = self._streams[request.sequence]
                call = Call(request, prompt, context.pieces(request), context.salt)
                calls.append((call, tokens // TOKENS_A_TURN))
                tokens += len(prompt)
        guesses = await together(starmap(self._generate_after, calls)) if calls else []
        by_stream = dict(zip((call.request.sequence for call, _ in calls), guesses, strict=True))
        return [by_stream.get(request.sequence, DraftResult(())) for request in requests]

    async def _generate_after(self, call: Call, turns: int) -> DraftResult:
        for _ in range(turns):
            await asyncio.sleep(0)
        if call.request.sequence not in self._streams:  # closed since, so it must not take a slot
            return DraftResult(())
        return await self._generate(call)

    async def _generate(self, call: Call) -> DraftResult:
        raise NotImplementedError

    def _guess(
        self,
        call: Call,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
        usage: Usage,
        runners_up: Sequence[tuple[int, float | None]] = (),  # ids, with log-probabilities
    ) -> DraftResult:
        tokens = believed(ids, call.request.count, self._vocab_size)
        return guess(tokens, logprobs, usage, runners_up)
