"""Keeps each sequence on one rank of a data-parallel tail, since each has its own KV cache."""

import random
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Sequence

from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.common import draft_by_sequence
from spectre.gateway.failures.tasks import gather_or_cancel
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult

MAX_PREFIXES = 1 << 14
SAMPLED = 64  # tokens or characters, at a prefix's end, that stand for all of it
# For the sake of a cached prefix, a rank may have this many more sequences than the least used
# rank, or a quarter more.
SPARE_SEQUENCES = 2

Context = Sequence[int] | str


class Ranks:
    """Tracks which rank has cached which prefix. All of a tail's targets share this."""

    def __init__(self, count: int) -> None:
        self.sequences = [0] * count  # open now, on each rank
        self._cached_on: OrderedDict[int, int] = OrderedDict()  # by a prefix's hash

    def choose(self, context: Context, cache_salt: str | None) -> int:
        """The rank with much of this context cached, unless it is loaded, or the least used."""
        fewest = min(self.sequences)
        spare = max(SPARE_SEQUENCES, fewest // 4)
        for prefix in _prefixes(context, cache_salt):
            rank = self._cached_on.get(prefix)
            if rank is not None and self.sequences[rank] - fewest < spare:
                return rank
        return random.choice([rank for rank, count in enumerate(self.sequences) if count == fewest])

    def remember(self, context: Context, cache_salt: str | None, rank: int) -> None:
        for prefix in _prefixes(context, cache_salt):
            self._cached_on[prefix] = rank
            self._cached_on.move_to_end(prefix)
        while len(self._cached_on) > MAX_PREFIXES:
            self._cached_on.popitem(last=False)

    def for_text(self, text: str, cache_salt: str | None) -> int:
        """A call by text has no sequence, and goes where its text has been."""
        rank = self.choose(text, cache_salt)
        self.remember(text, cache_salt, rank)
        return rank


def _prefixes(context: Context, cache_salt: str | None) -> list[int]:
    """Hashes of its two longest prefixes whose length is a power of two."""
    longest = 1 << len(context).bit_length() >> 1
    ends = [end for end in (longest, longest // 2) if end]
    return [hash((cache_salt, end, *context[max(0, end - SAMPLED) : end])) for end in ends]


class Ranked:
    """One drafter for each rank. A sequence stays with its rank until it is closed."""

    def __init__(self, ranks: Ranks, drafter_of: Callable[[int], Drafter]) -> None:
        self._ranks = ranks
        self._drafters = [drafter_of(rank) for rank in range(len(ranks.sequences))]
        self._rank_of: dict[int, int] = {}  # the rank of each sequence

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        if (rank := self._rank_of.get(sequence)) is None:
            rank = self._rank_of[sequence] = self._ranks.choose(prompt, cache_salt)
            self._ranks.sequences[rank] += 1
        self._ranks.remember(prompt, cache_salt, rank)
        self._drafters[rank].open(sequence, prompt, cache_salt)

    def close(self, sequence: int) -> None:
        if (rank := self._rank_of.pop(sequence, None)) is not None:
            self._ranks.sequences[rank] -= 1
            self._drafters[rank].close(sequence)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        if len(self._drafters) == 1 or not requests:
            return await self._drafters[0].draft(requests)
        by_rank: dict[int, list[DraftRequest]] = {}
        for request in requests:
            by_rank.setdefault(self._rank_of.get(request.sequence, 0), []).append(request)
        replies = await gather_or_cancel(
            draft_by_sequence(self._drafters[rank], some) for rank, some in by_rank.items()
        )
        results = ChainMap(*replies)
        return [results[request.sequence] for request in requests]
