"""How our draft tokens fare against the target's own drafter, and so what they add to it.

Both are right about the same easy tokens, so two acceptance rates do not say what ours would add.
It is learned by counting, for each kind of our tokens, which of the two had the committed one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

UNSEEN, RIGHT, WRONG = range(3)  # what the local drafter was at a committed token
MEMORY = 256  # tokens of one kind
PRIOR_WEIGHT = 8  # tokens of one kind that all of its source's count for
DISPUTE_WEIGHT = 2  # likewise, of the tokens that only one of the two had right
TRIED = 24  # of a tail's tokens, before which it may yet prove useful
PROBED_MEMORY = 4 * TRIED  # of a tail's tokens, while it is only probed


def run_length(acceptance: float, length: int) -> float:
    """The tokens that a step commits with a draft of this length."""
    return sum([acceptance**depth for depth in range(length + 1)])


class Odds(NamedTuple):
    """Probabilities for each of our tokens, where all before it were right in both drafts."""

    shared: Floats  # that the local one is right too, if ours is
    won: Floats  # that the local one is wrong and overridden, if ours is right
    lost: Floats  # that the local one is right and overridden, if ours is wrong


def token_gains(probs: Floats, odds: Odds, length: int, acceptance: float | Floats) -> Floats:
    """What verifying each of our tokens adds to the tokens of a step. The last axis is a draft.

    `probs` are their accept probabilities; `length` and `acceptance` are the local drafter's.
    A token of ours counts if it is accepted, and either a token up to it has won against the local
    draft or that draft was right to its end. One that overrides a right token loses that token,
    and those that would have followed.
    """
    depths = np.arange(probs.shape[-1])
    within = depths < length
    ones = np.ones_like(probs[..., :1])
    reached = probs.cumprod(axis=-1)
    shared = np.concatenate((ones, odds.shared[..., :-1]), axis=-1).cumprod(axis=-1)
    ahead = (shared * np.where(within, odds.won, depths == length)).cumsum(axis=-1)
    missed = np.concatenate((ones, reached[..., :-1]), axis=-1) - reached
    rest = np.minimum(acceptance, 0.999)
    forgone = (1 - rest ** np.maximum(length - depths, 0)) / (1 - rest)
    gains: Floats = reached * ahead - missed * shared * odds.lost * forgone
    return gains


class Agreement:
    """For one calibration, and the sequences at one level of local acceptance."""

    def __init__(self, tail_kinds: slice, lookup_kinds: slice) -> None:
        self._sources = tail_kinds, lookup_kinds
        self._kinds = bytearray()  # of the tokens that have been judged since the last `learn`
        self._outcomes = bytearray()  # the local drafter's mark for each, plus 3 if ours was wrong
        self._counts = np.zeros((2, 2, 256))  # by ours right or wrong, the local likewise, and kind
        self.table = np.zeros((3, 256))  # `Odds`, by kind
        self.usual = np.zeros(3)  # `Odds` of a tail's token that is not drafted yet
        self.overrides = bytes(256)  # for `bytes.translate`: 1 for the kinds that should
        self.helps = True  # whether the tail adds enough to be asked
        self._current = False

    @property
    def tried(self) -> bool:
        return bool(self._counts[..., self._sources[0]].sum() >= TRIED)

    @property
    def shared_tokens(self) -> tuple[float, float]:
        """Of the tail's right tokens lately: those that the local drafter had too, and all."""
        both, won = self._counts[0, :, self._sources[0]].sum(axis=1)
        return both, both + won

    def forget(self) -> None:
        """Leaves the tail's tokens so little weight that a few probes can outweigh them."""
        counts = self._counts[..., self._sources[0]]
        counts *= min(1.0, PROBED_MEMORY / (counts.sum() or 1))

    def record(self, kinds: bytes, right: int, marks: bytes | bytearray) -> None:
        """Our tokens, of which all but perhaps the last were right, and the marks from there on."""
        self._kinds += kinds
        self._outcomes += marks[:right]
        if len(kinds) > right:
            self._outcomes.append(3 + marks[right])

    def learn(self, probs: Floats, acceptance: float, length: int) -> None:
        """`probs`: by kind. `acceptance` and `length` are the local drafter's."""
        if self._current and not self._kinds:
            return
        self._count()
        self._current = True
        overrides = np.zeros(256, bool)
        # Whoever wins a dispute goes on for about half a local draft.
        depths = np.arange(1 + length // 2)
        ours, theirs = (probs[:, None] ** depths).sum(axis=1), run_length(acceptance, length // 2)
        for kinds in self._sources:
            (both, won), (lost, neither) = self._counts[..., kinds]
            # It starts at 0, so that the local draft is never overridden on a hope.
            share = _rates(won, lost, 0.0, DISPUTE_WEIGHT)
            overrides[kinds] = wins = share * ours[kinds] > (1 - share) * theirs
            shared = _rates(both, won, acceptance, PRIOR_WEIGHT)
            rescued = _rates(lost, neither, acceptance, PRIOR_WEIGHT)
            self.table[:, kinds] = shared, wins * (1 - shared), wins * rescued
        self.overrides = overrides.astype(np.uint8).tobytes()
        kinds = self._sources[0]
        right, wrong = self._counts[..., kinds].sum(axis=1) + 1e-6
        self.usual = np.average(self.table[:, kinds], axis=1, weights=(right, right, wrong))

    def _count(self) -> None:
        kinds, outcomes = (np.frombuffer(each, np.uint8) for each in (self._kinds, self._outcomes))
        new = np.bincount(outcomes.astype(int) * 256 + kinds, minlength=6 * 256)
        seen = new.reshape(2, 3, 256)[:, RIGHT:]
        self._counts = self._counts * (1 - 1 / MEMORY) ** seen.sum(axis=(0, 1)) + seen
        self._kinds, self._outcomes = bytearray(), bytearray()


def _rates(yes: Floats, no: Floats, first: float, weight: float) -> Floats:
    """Each kind's, drawn towards that of all, which starts at `first`."""
    pooled = (yes.sum() + first * weight) / (yes.sum() + no.sum() + weight)
    rates: Floats = (yes + pooled * weight) / (yes + no + weight)
    return rates
