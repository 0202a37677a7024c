"""Drafts as integer matrices, so that the scheduler does no work for each draft."""

from array import array
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..protocol import MAX_BRANCH_TOKENS, Draft

Ints = NDArray[np.int64]

BRANCH_COLUMNS = 4 + MAX_BRANCH_TOKENS  # its draft's row, its place, length and limit, its tokens


class PackedDrafts(Struct, frozen=True):
    """One message's drafts, from the HTTP process to the scheduler, padded to the longest."""

    sequences: list[int]
    positions: bytes  # int64 [drafts]
    lengths: bytes  # int64 [drafts]
    waits: bytes  # float64 [drafts]
    tokens: bytes  # int64 [drafts, longest]
    limits: bytes  # int64 [drafts, longest]: for a step that starts at each token
    overrides: bytes = b""  # uint8 [drafts, longest]; empty if none has any
    branches: bytes = b""  # int64 [branches, BRANCH_COLUMNS]


def pack(drafts: Collection[Draft]) -> PackedDrafts:
    """At least one draft, and at most one for each sequence."""
    lengths = np.array([len(draft.tokens) for draft in drafts], np.int64)
    used = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(used.shape, np.int64)
    tokens[used] = np.fromiter(chain.from_iterable(draft.tokens for draft in drafts), np.int64)
    limits = used * np.array([draft.limit for draft in drafts], np.int64)[:, None]
    for row, draft in enumerate(drafts):
        if given := draft.limits[: len(draft.tokens)]:
            limits[row, : len(given)] = given
    overrides = b""
    if any(draft.overrides for draft in drafts):
        longest = used.shape[1]
        overrides = b"".join(draft.overrides[:longest].ljust(longest, b"\0") for draft in drafts)
    return PackedDrafts(
        sequences=[draft.sequence for draft in drafts],
        positions=np.array([draft.position for draft in drafts], np.int64).tobytes(),
        lengths=lengths.tobytes(),
        waits=np.array([draft.wait for draft in drafts], np.float64).tobytes(),
        tokens=tokens.tobytes(),
        limits=limits.tobytes(),
        overrides=overrides,
        branches=_pack_branches(drafts),
    )


def _pack_branches(drafts: Collection[Draft]) -> bytes:
    rows = (
        array("q", (row, branch.at, len(branch.tokens), branch.limit, *branch.tokens)).tobytes()
        for row, draft in enumerate(drafts)
        for branch in draft.branches
    )
    return b"".join([row.ljust(8 * BRANCH_COLUMNS, b"\0") for row in rows])


class Plan(NamedTuple):
    """The drafts for the next step, which the device lines up against the step in flight."""

    lag: int  # the width of the step in flight; 0 with none
    slots: Ints  # [n], ascending
    expected: Ints  # [n]: the tokens that each will verify, if its draft is right so far
    # [n, 1 + (lag + 1) + (lag + longest draft)], as the device gets it:
    # - the length of the answer as the host knows it;
    # - how many tokens to verify, by how many the step in flight commits;
    # - the draft, from that length on.
    rows: Ints
    # [n, lag + local length], beside a local drafter: not 0 for the tokens that win against its.
    overrides: NDArray[np.uint8] | None = None
    # [n, lag, 1 + widest step], for a rollback at each token of the step in flight: how many tokens
    # to verify, and the branch, from the token that the step has to end with.
    branches: Ints | None = None

    def for_batch(self, slots: Ints) -> "Plan":
        """A row for each of these slots, in their order. Those with no draft verify nothing."""
        places = self.slots.searchsorted(slots)
        missing = self.slots.take(places, mode="clip") != slots
        expected = self.expected.take(places, mode="clip")
        rows = self.rows.take(places, 0, mode="clip")
        expected[missing] = rows[missing] = 0
        overrides = None if self.overrides is None else self.overrides.take(places, 0, mode="clip")
        branches = None
        if self.branches is not None:
            branches = self.branches.take(places, 0, mode="clip")
            branches[missing] = 0
        return Plan(self.lag, slots, expected, rows, overrides, branches)


class Checked(NamedTuple):
    """What a step verified for each sequence, as in `Commit`."""

    verified: Ints
    local_verified: Ints | None = None
    local_right: Ints | None = None

    def of(self, rows: NDArray[np.bool_]) -> "Checked":
        local = (None if column is None else column[rows] for column in self[1:])
        return Checked(self.verified[rows], *local)


def read_checked(chains: Ints, local_length: int, tokens: Ints, counts: Ints) -> Checked:
    """A row of `chains` is the local draft, the chain's length, and `Stack`'s two lengths if any.

    The first `counts` of each row of `tokens` were committed.
    """
    local, drafted = chains[:, :local_length], chains[:, local_length] - 1  # a grammar may cut it
    if not local_length:
        return Checked(drafted)
    right = np.minimum((local == tokens[:, :local_length]).cumprod(1).sum(1), counts)
    sources = chains[:, local_length + 1 :]
    remote, own = sources.T if sources.size else (0, local_length)
    return Checked(np.minimum(remote, drafted), np.minimum(own, drafted), right)
