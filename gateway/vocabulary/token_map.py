"""What each of the target's tokens becomes for a tail, be that text or the tail's ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T", bytes, tuple[int, ...])


@dataclass(frozen=True)
class TokenMap(Generic[T]):
    usual: Callable[[Sequence[int]], list[T]]  # for tokens that have no entry
    entries: Mapping[tuple[int, ...], T]  # a run's entry stands for its last token

    def of(self, ids: Sequence[int], start: int = 0, end: int | None = None) -> list[T]:
        """One item for each token of that range. No item depends on a later token."""
        part = ids[start:end]
        items = self.usual(part)
        if not self.tokens.isdisjoint(part):
            for index, token in enumerate(part):
                if token in self.tokens:
                    past = start + index + 1
                    run = tuple(ids[max(0, past - self._longest) : past])
                    found = (self.entries.get(run[at:]) for at in range(len(run)))
                    items[index] = next((item for item in found if item is not None), items[index])
        return items

    @cached_property
    def tokens(self) -> frozenset[int]:
        """Those that may have an entry."""
        return frozenset(run[-1] for run in self.entries)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.entries))
