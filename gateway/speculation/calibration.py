"""How likely a guessed token is to be right, learned from every token that the target commits.

A guess teaches as much whether or not it was verified. Each estimate starts from a coarser one.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable

from spectre.gateway.speculation.estimates import Acceptance
from spectre.gateway.speculation.lookup import Match
from spectre.gateway.speculation.sequence import Hint

_LENGTHS = (1, 2, 3, 4, 6, 10, 20)  # each class of match ends at one of these
_WEIGHT = 16  # tokens that a starting value counts for


class Chances:
    """Of one source, for greedy or for sampled answers."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._by_kind: defaultdict[Hashable, Acceptance] = defaultdict(lambda: Acceptance(256))

    def of_match(self, token: int, match: Match) -> Hint:
        kind = bisect_left(_LENGTHS, match.length), match.resumed
        return self._hint(token, kind, match.length / (match.length + 3))

    def of_choice(self, token: int, confidence: float, second: bool = False) -> Hint:
        """`confidence`: the probability that the drafter gave it."""
        return self._hint(token, (second, int(10 * confidence)), confidence)

    def weigh(self, choice: Hint, found: Hint) -> Hint:
        """The better of the drafter's choice and the lookup's, with the other as its rival."""
        mine, theirs = choice.chance, found.chance
        kind = int(5 * mine), int(4 * theirs)
        if choice.token == found.token:
            odds = mine * (1 + 6 * theirs)
            return self._refine(choice, ("agrees", kind), odds / (odds + 1 - mine))
        either = max(1 - mine * theirs, 1e-6)
        found = Hint(found.token, found.source, theirs)
        self._refine(
            choice, ("differs", kind), mine * (1 - 0.6 * theirs) / (1 - 0.6 * mine * theirs)
        )
        self._refine(found, ("overrides", kind), 0.6 * theirs * (1 - mine) / either)
        best, other = (found, choice) if found.chance > choice.chance else (choice, found)
        rivals, choice.rivals = choice.rivals, ()
        best.rivals = (other, *rivals)
        return best

    def _hint(self, token: int, kind: Hashable, start: float) -> Hint:
        estimate = self._by_kind[kind]
        return Hint(token, self._source, estimate.rate(start, _WEIGHT), (estimate,))

    def _refine(self, hint: Hint, kind: Hashable, start: float) -> Hint:
        estimate = self._by_kind[kind]
        hint.chance, hint.estimates = estimate.rate(start, _WEIGHT), (*hint.estimates, estimate)
        return hint
