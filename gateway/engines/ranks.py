"""Keeps each sequence on one rank of a data-parallel tail, since each has its own KV cache."""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence

from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.common import together
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult

MAX_PREFIXES = 1 << 14
SAMPLED = 64  # tokens or characters, at a prefix's end, that stand for all of it
# For the sake of a cached prefix, a rank may have this many more streams than the least used
# rank, or a quarter more.
SPARE_STREAMS = 2

Context = Sequence[int] | str


class Ranks:
    """Which rank has read which prefix. All of a tail's targets share this."""

    def __init__(self, count: int) -> None:
        self.streams = [0] * count  # open now, on each rank
        self._readers: OrderedDict[int, int] = OrderedDict()  # by a prefix's hash

    def choose(self, context: Context, cache_salt: str | None) -> int:
        """The rank that has read much of this context, unless it is crowded, or the least used."""
        fewest = min(self.streams)
        for prefix in _prefixes(context, cache_salt):
            rank = self._readers.get(prefix)
            if rank is not None and self.streams[rank] - fewest < max(SPARE_STREAMS, fewest // 4):
                return rank
        return random.choice([rank for rank, count in enumerate(self.streams) if count == fewest])

    def remember(self, context: Context, cache_salt: str | None, rank: int) -> None:
        for prefix in _prefixes(context, cache_salt):
            self._readers[prefix] = rank
            self._readers.move_to_end(prefix)
        while len(self._readers) > MAX_PREFIXES:
            self._readers.popitem(last=False)

    def for_text(self, text: str, cache_salt: str | None) -> int:
        """A call by text has no stream, and goes where its text has been."""
        rank = self.choose(text, cache_salt)
        self.remember(text, cache_salt, rank)
        return rank


def _prefixes(context: Context, cache_salt: str | None) -> list[int]:
    """Hashes of its two longest prefixes whose length is a power of two."""
    longest = 1 << len(context).bit_length() >> 1
    ends = [end for end in (longest, longest // 2) if end]
    return [hash((cache_salt, end, *context[max(0, end - SAMPLED) : end])) for end in ends]


class Ranked:
    """One drafter for each rank. A stream stays with its rank until it is closed."""

    def __init__(self, ranks: Ranks, drafter_of: Callable[[int], Drafter]) -> None:
        self._ranks = ranks
        self._drafters = [drafter_of(rank) for rank in range(len(ranks.streams))]
        self._placed: dict[int, int] = {}  # the rank of each stream

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        if (rank := self._placed.get(stream)) is None:
            rank = self._placed[stream] = self._ranks.choose(prompt, cache_salt)
            self._ranks.streams[rank] += 1
        self._ranks.remember(prompt, cache_salt, rank)
        self._drafters[rank].open(stream, prompt, cache_salt)

    def close(self, stream: int) -> None:
        if (rank := self._placed.pop(stream, None)) is not None:
            self._ranks.streams[rank] -= 1
            self._drafters[rank].close(stream)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        if len(self._drafters) == 1 or not requests:
            return await self._drafters[0].draft(requests)
        by_rank: dict[int, list[DraftRequest]] = {}
        for request in requests:
            by_rank.setdefault(self._placed.get(request.sequence, 0), []).append(request)
        replies = await together(self._drafters[rank].draft(some) for rank, some in by_rank.items())
        guesses = {
            request.sequence: guess
            for some, reply in zip(by_rank.values(), replies, strict=True)
            for request, guess in zip(some, reply, strict=True)
        }
        return [guesses[request.sequence] for request in requests]
