"""The probability that a draft token is accepted if all before it are, learned by its kind.

A kind is one byte that says what is known of a token: the drafter's confidence in it, the length
of the lookup's match, or how the two compare. Every committed token teaches, whether or not the
draft that predicted it was verified.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from math import inf
from typing import NamedTuple

import numpy as np

from spectre.gateway.speculation.agreement import Agreement, Floats
from spectre.gateway.speculation.lookup import Match

FIRST_ACCEPTANCE = 0.7  # about what a small model of the target's family reaches
MEMORY = 256  # tokens of one kind
PRIOR_WEIGHT = 16  # tokens that a kind's starting value counts for
ONE = 255  # a probability of 1, as a byte

_priors: list[float] = []


def _kinds(priors: Iterable[float]) -> int:
    """Adds a kind for each starting value, and returns the first."""
    first = len(_priors)
    _priors.extend(priors)
    return first


def _centres(bins: int) -> list[float]:
    return [(index + 0.5) / bins for index in range(bins)]


# The starting values only have to be in the right order: a few dozen tokens replace them.
_CONFIDENCE_BINS, _TAIL_BINS, _LOOKUP_BINS = 10, 5, 4
_PAIRS = list(product(_centres(_TAIL_BINS), _centres(_LOOKUP_BINS)))
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20, 40)  # each kind of match ends at one of these

ABSENT = _kinds([0.0])  # no token
_SECOND_CHOICE = _kinds(_centres(_CONFIDENCE_BINS))
# The tail's first choice: with no confidence, with one, and beside the lookup's token.
UNRATED = _kinds([FIRST_ACCEPTANCE])
_FIRST_CHOICE = _kinds(_centres(_CONFIDENCE_BINS))
AGREES = _kinds(tail * (1 + 6 * found) / (1 + 6 * tail * found) for tail, found in _PAIRS)
DIFFERS = _kinds(tail * (1 - 0.6 * found) / (1 - 0.6 * tail * found) for tail, found in _PAIRS)
# The lookup's token: against the tail's, and alone.
OVERRIDES = _kinds(0.6 * found * (1 - tail) / (1 - tail * found) for tail, found in _PAIRS)
_MATCH = _kinds(length / (length + 3) for length in _MATCH_LENGTHS * 2)

LOOKUP_KINDS = bytes(range(OVERRIDES, len(_priors)))
_PRIORS = np.array(_priors + [0.0] * (256 - len(_priors)))
_BY_LENGTH = [  # for matches that are not resumed, and for those that are
    (first + np.searchsorted(_MATCH_LENGTHS, range(_MATCH_LENGTHS[-1]))).astype(np.uint8).tobytes()
    for first in (_MATCH, _MATCH + len(_MATCH_LENGTHS))
]


def _classifier(first: int) -> Callable[[float], int]:
    edges = [step / _CONFIDENCE_BINS for step in range(1, _CONFIDENCE_BINS)]
    return partial(bisect_right, [-inf] * first + edges)


# From the probability that the drafter gave a token to its kind, with no Python call in between.
first_choice_kind = _classifier(_FIRST_CHOICE)
second_choice_kind = _classifier(_SECOND_CHOICE)


def match_kinds(match: Match, count: int) -> bytes:
    """Of the next tokens of a match, which grows with each."""
    kinds = _BY_LENGTH[match.resumed]
    return kinds[match.length : match.length + count].ljust(count, kinds[-1:])


def comparison(tail_prob: int, lookup_prob: int) -> int:
    """What to add to AGREES, DIFFERS or OVERRIDES, for two probabilities as bytes."""
    return tail_prob * _TAIL_BINS // 256 * _LOOKUP_BINS + lookup_prob * _LOOKUP_BINS // 256


def as_matrix(probs: Iterable[bytes], width: int, padding: int = 0) -> Floats:
    """A row of probabilities for each run of tokens, cut or padded to one width."""
    pad = bytes([padding])
    data = b"".join([row[:width].ljust(width, pad) for row in probs])
    return np.frombuffer(data, np.uint8).reshape(-1, width) / ONE


class Judged(NamedTuple):
    """Counts of the tail's tokens."""

    right: int  # first choices
    wrong: int
    rescued: int | None  # right second choices; None if it gave none


class Calibration:
    """For one tail, and for either greedy or sampled answers."""

    def __init__(self) -> None:
        # The kinds of the tokens that have been judged since the last `learn`.
        self.right = bytearray()
        self.wrong = bytearray()
        self._right_counts = np.zeros(256)
        self._counts = np.zeros(256)
        self.table = self._table()  # for `bytes.translate`: each kind's probability, as a byte
        # By the level of the local drafter's acceptance. Without one there are none.
        self.agreements = defaultdict[int, Agreement](
            partial(Agreement, slice(UNRATED, OVERRIDES), slice(OVERRIDES, len(_priors)))
        )

    def learn(self) -> Judged:
        if not (self.right or self.wrong):
            return Judged(0, 0, None)
        right = np.bincount(np.frombuffer(self.right, np.uint8), minlength=256)
        wrong = np.bincount(np.frombuffer(self.wrong, np.uint8), minlength=256)
        self.right = bytearray()
        self.wrong = bytearray()
        judged = right + wrong
        kept = (1 - 1 / MEMORY) ** judged
        self._right_counts = self._right_counts * kept + right
        self._counts = self._counts * kept + judged
        self.table = self._table()
        firsts, seconds = slice(UNRATED, OVERRIDES), slice(_SECOND_CHOICE, UNRATED)
        rescued = sum(right[seconds].tolist()) if any(judged[seconds].tolist()) else None
        return Judged(sum(right[firsts].tolist()), sum(wrong[firsts].tolist()), rescued)

    def _table(self) -> bytes:
        self._right_counts[ABSENT] = 0
        probs = (self._right_counts + PRIOR_WEIGHT * _PRIORS) / (self._counts + PRIOR_WEIGHT)
        return bytes((ONE * probs + 0.5).astype(np.uint8))
