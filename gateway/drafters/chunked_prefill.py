"""Prefills a long prompt into a tail's prefix cache in short calls.

In one call it would stop the tail's own users, and every other draft, for as long as it
takes. Between chunks the draft scheduler can give them a turn.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre.gateway.engines.base import STILL_PREFILLING, Drafter
from spectre.gateway.engines.common import draft_by_sequence
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lookup import SharedTokens

FIRST_CHUNK, MIN_CHUNK = 64, 16  # tokens
BLOCK = 64  # tokens
MAX_BLOCKS = 1 << 14
OPENED_AT_ONCE = 1 << 17  # tokens: the drafter encodes a chunk with all that comes before it


class PrefillStats:
    """One tail's prefill rate and recently cached blocks. All its targets share this."""

    def __init__(self, cache_tokens: int | None, step: int = 1, ranks: int = 1) -> None:
        self.step = step  # a cached prefix ends at a multiple of it: a page, or a checkpoint
        self.rate: float | None = None  # tokens a second, a call's overhead included
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._max_blocks = min(MAX_BLOCKS, cache_tokens // BLOCK) if cache_tokens else MAX_BLOCKS
        if ranks > 1:  # the next sequence may go to a rank that has cached none of it
            self._max_blocks = 0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_CHUNK:
            rate = tokens / max(seconds, 1e-4)
            self.rate = rate if self.rate is None else self.rate + 0.3 * (rate - self.rate)

    def cached_tokens(self, blocks: Sequence[int]) -> int:
        """Tokens that it should have cached. A chunk short of them makes llama.cpp drop them."""
        count = next((at for at, b in enumerate(blocks) if b not in self._blocks), len(blocks))
        return BLOCK * count // self.step * self.step

    def chunk_end(self, start: int, size: int) -> int:
        """Where a chunk ends, so that the next one prefills none of it again."""
        return max((start + size) // self.step, start // self.step + 1) * self.step

    def remember(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is forgotten from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)


@dataclass(slots=True)
class _State:
    """A sequence whose prefill has not finished."""

    prompt: Sequence[int]
    cache_salt: str | None
    blocks: list[int]  # a hash of the prompt up to each block's end
    prefilled: int = 0


class ChunkedPrefill:
    def __init__(self, drafter: Drafter, stats: PrefillStats, seconds: Callable[[], float]) -> None:
        """`seconds`: how long a chunk may take now."""
        self._drafter, self._stats, self._seconds = drafter, stats, seconds
        self._prefilling: dict[int, _State] = {}

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        blocks = []
        digest = hash(cache_salt)
        data = SharedTokens.of(prompt).tobytes()
        size = 4 * BLOCK
        for end in range(size, len(data) + 1, size):
            blocks.append(digest := hash((digest, data[end - size : end])))
        self._prefilling[sequence] = _State(prompt, cache_salt, blocks)

    def close(self, sequence: int) -> None:
        self._prefilling.pop(sequence, None)
        self._drafter.close(sequence)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        if self._prefilling.keys().isdisjoint([request.sequence for request in requests]):
            return await self._drafter.draft(requests)
        rate = self._stats.rate
        budget = FIRST_CHUNK if rate is None else max(MIN_CHUNK, int(rate * self._seconds()))
        sent = []
        chunks = []
        opened = 0
        for request in requests:
            if (state := self._prefilling.get(request.sequence)) is None:
                sent.append(request)
            elif budget > 0 and opened < OPENED_AT_ONCE:
                # Another sample of the same prompt may have been prefilled meanwhile.
                state.prefilled = max(state.prefilled, self._stats.cached_tokens(state.blocks))
                end = len(state.prompt)
                if state.prefilled + budget < end:
                    end = min(self._stats.chunk_end(state.prefilled, budget), end)
                opened += end
                budget -= end - state.prefilled
                self._drafter.open(request.sequence, state.prompt[:end], state.cache_salt)
                whole = end == len(state.prompt)
                sent.append(request if whole else DraftRequest.of(request.sequence, (), 1))
                chunks.append((request.sequence, state, end))
        results = await draft_by_sequence(self._drafter, sent)
        for sequence, state, end in chunks:
            if not (results[sequence].tokens or results[sequence].usage.prompt):
                continue  # the tail had no room for it, and has prefilled nothing
            state.prefilled = end
            if end < len(state.prompt):
                results[sequence] = DraftResult((), prefilling=True, usage=results[sequence].usage)
            elif self._prefilling.get(sequence) is state:
                self._stats.remember(self._prefilling.pop(sequence).blocks)
        return [results.get(request.sequence, STILL_PREFILLING) for request in requests]
