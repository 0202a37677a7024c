"""The branches of each slot's draft, by the place at which they leave it."""

from typing import NamedTuple

import numpy as np

from ..protocol import MAX_BRANCH_TOKENS, MAX_BRANCHES
from .drafts import BRANCH_COLUMNS, Ints


class Found(NamedTuple):
    lengths: Ints  # 0 where there is no branch
    limits: Ints
    tokens: Ints  # padded with valid ids


class BranchTable:
    def __init__(self, slots: int, max_width: int) -> None:
        self.held = np.zeros(slots, bool)  # whether the slot has any
        # A length, a limit and the tokens. The last place stays empty, for all those past it.
        columns = 2 + max(MAX_BRANCH_TOKENS, max_width)
        self._cells = np.zeros((slots, MAX_BRANCHES + 1, columns), np.int64)

    def add(self, slots: Ints, packed: bytes) -> None:
        """`slots` has one for each of the packed drafts: -1 for those to leave out."""
        rows = np.frombuffer(packed, np.int64).reshape(-1, BRANCH_COLUMNS)
        rows = rows[slots[rows[:, 0]] >= 0]
        owners = slots[rows[:, 0]]
        self._cells[owners, rows[:, 1], : BRANCH_COLUMNS - 2] = rows[:, 2:]
        self.held[owners] = True

    def clear(self, slots: Ints | int) -> None:
        if np.count_nonzero(self.held[slots]):
            self._cells[slots, :, 0] = 0
            self.held[slots] = False

    def at(self, slots: Ints, places: Ints) -> Found:
        cells = self._cells[slots, np.minimum(places, MAX_BRANCHES)]
        return Found(cells[..., 0], cells[..., 1], cells[..., 2:])
