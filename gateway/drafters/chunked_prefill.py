"""Reads a long prompt into a tail's prefix cache in short calls.

In one call its prefill would stop the tail's own users, and every other draft, for as long as it
takes. Between slices the draft scheduler can give them a turn.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre.gateway.engines.base import Drafter
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lookup import SharedTokens

FIRST_SLICE, LEAST_SLICE = 64, 16  # tokens
BLOCK = 64  # tokens
MAX_BLOCKS = 1 << 14
OPENED_AT_ONCE = 1 << 17  # tokens: the drafter encodes a slice with all that comes before it


class Reading:
    """How fast one tail reads, and what it has read lately. All its targets share this."""

    def __init__(self, cache_tokens: int | None, step: int = 1, ranks: int = 1) -> None:
        self.step = step  # a cached prefix ends at a multiple of it: a page, or a checkpoint
        self.rate: float | None = None  # tokens a second, a call's overhead included
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._most = min(MAX_BLOCKS, cache_tokens // BLOCK) if cache_tokens else MAX_BLOCKS
        if ranks > 1:  # the next stream may go to a rank that has read none of it
            self._most = 0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_SLICE:
            rate = tokens / max(seconds, 1e-4)
            self.rate = rate if self.rate is None else self.rate + 0.3 * (rate - self.rate)

    def known(self, blocks: Sequence[int]) -> int:
        """Tokens that it should have cached. A slice short of them makes llama.cpp drop them."""
        count = next((at for at, b in enumerate(blocks) if b not in self._blocks), len(blocks))
        return BLOCK * count // self.step * self.step

    def slice_end(self, start: int, most: int) -> int:
        """Where a slice ends, so that the next one reads none of it again."""
        return max((start + most) // self.step, start // self.step + 1) * self.step

    def remember(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is forgotten from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)


@dataclass(slots=True)
class _Stream:
    """One whose prompt has not been read to its end."""

    prompt: Sequence[int]
    cache_salt: str | None
    blocks: list[int]  # a hash of the prompt up to each block's end
    read: int = 0


class ChunkedPrefill:
    def __init__(self, drafter: Drafter, reading: Reading, seconds: Callable[[], float]) -> None:
        """`seconds`: how long a slice may take now."""
        self._drafter, self._reading, self._seconds = drafter, reading, seconds
        self._unread: dict[int, _Stream] = {}

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        blocks, digest = [], hash(cache_salt)
        data, size = SharedTokens.of(prompt).tobytes(), 4 * BLOCK
        for end in range(size, len(data) + 1, size):
            blocks.append(digest := hash((digest, data[end - size : end])))
        self._unread[stream] = _Stream(prompt, cache_salt, blocks)

    def close(self, stream: int) -> None:
        self._unread.pop(stream, None)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        if self._unread.keys().isdisjoint([request.sequence for request in requests]):
            return await self._drafter.draft(requests)
        rate = self._reading.rate
        room = FIRST_SLICE if rate is None else max(LEAST_SLICE, int(rate * self._seconds()))
        sent, slices, opened = [], [], 0
        for request in requests:
            if (state := self._unread.get(request.sequence)) is None:
                sent.append(request)
            elif room > 0 and opened < OPENED_AT_ONCE:
                # Another sample of the same prompt may have been read meanwhile.
                state.read = max(state.read, self._reading.known(state.blocks))
                end = len(state.prompt)
                if state.read + room < end:
                    end = min(self._reading.slice_end(state.read, room), end)
                opened += end
                room -= end - state.read
                self._drafter.open(request.sequence, state.prompt[:end], state.cache_salt)
                sent.append(
                    request if end == len(state.prompt) else DraftRequest(request.sequence, (), 1)
                )
                slices.append((request.sequence, state, end))
        guesses = dict(
            zip((r.sequence for r in sent), await self._drafter.draft(sent), strict=True)
        )
        for stream, state, end in slices:
            if not (guesses[stream].tokens or guesses[stream].usage.prompt):
                continue  # the tail had no room for it, and has read nothing
            state.read = end
            if end < len(state.prompt):
                guesses[stream] = DraftResult((), prefilling=True, usage=guesses[stream].usage)
            elif self._unread.get(stream) is state:
                self._reading.remember(self._unread.pop(stream).blocks)
        return [
            guesses.get(request.sequence, DraftResult((), prefilling=True)) for request in requests
        ]
