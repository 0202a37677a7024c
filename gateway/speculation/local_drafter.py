"""What is known of the target's own drafter, such as an EAGLE3 or MTP head."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cache

from spectre.engine_patches.protocol import Commit
from spectre.gateway.speculation.agreement import RIGHT, UNSEEN, WRONG, run_length
from spectre.gateway.speculation.estimates import LONG_MEMORY, Acceptance
from spectre.gateway.speculation.sequence import SequenceState

# Sequences are grouped by its acceptance: where it fails, is fair, and is hard to beat.
LEVELS = (0.45, 0.75)
FIRST_ACCEPTANCES = (0.3, 0.6, 0.85)  # of each level
MEMORY = 512  # tokens, of a level and of all together
SEQUENCE_MEMORY = 96  # tokens; with fewer, sequences would change their level by chance
PRIOR_WEIGHT = 8  # tokens that a starting value counts for


class LocalDrafter:
    def __init__(self, length: int) -> None:
        self.length = length  # of its drafts; 0: the target has none
        self.usual = Acceptance(LONG_MEMORY)
        self.beside_ours = Acceptance(MEMORY)  # at the tokens that we had right
        self._recent = Acceptance(MEMORY)
        self._levels = [Acceptance(MEMORY) for _ in FIRST_ACCEPTANCES]

    @property
    def acceptance(self) -> float:
        return self._recent.rate(FIRST_ACCEPTANCES[1], PRIOR_WEIGHT) if self.length else 0.0

    def acceptance_at(self, level: int) -> float:
        return self._levels[level].rate(FIRST_ACCEPTANCES[level], PRIOR_WEIGHT)

    def acceptance_for(self, sequence: SequenceState) -> float:
        assert sequence.local_acceptance
        return sequence.local_acceptance.rate(self.acceptance, PRIOR_WEIGHT)

    def tokens_per_step(self, sequences: Iterable[SequenceState]) -> float:
        """The acceptance length that they would have without us."""
        if not self.length:
            return 1.0
        by_level = [
            run_length(self.acceptance_at(at), self.length) for at in range(len(LEVELS) + 1)
        ]
        lengths = [by_level[sequence.level] for sequence in sequences]
        return sum(lengths) / len(lengths) if lengths else run_length(self.acceptance, self.length)

    def begin(self, sequence: SequenceState) -> None:
        sequence.local_marks = bytearray([UNSEEN]) * len(sequence.output)
        sequence.local_acceptance = Acceptance(SEQUENCE_MEMORY)
        sequence.level = bisect_right(LEVELS, self.acceptance)

    def mark(self, sequence: SequenceState, commit: Commit, stepped: bool) -> None:
        """Notes which of a commit's tokens it had drafted. A prefill has no draft."""
        count = len(commit.tokens)
        drafted = min(self.length, count) if stepped else 0
        sequence.local_marks += _marks(min(commit.local_right, drafted), drafted)
        sequence.local_marks += bytes([UNSEEN]) * (count - drafted)

    def learn(self, sequence: SequenceState, commit: Commit) -> None:
        marks = sequence.local_marks[commit.position : commit.position + len(commit.tokens)]
        right, wrong, own = marks.count(RIGHT), marks.count(WRONG), sequence.local_acceptance
        assert own
        for acceptance in (own, self._levels[sequence.level], self._recent, self.usual):
            acceptance.observe_many(right, wrong)
        if ours := min(commit.verified, len(commit.tokens) - 1):
            self.beside_ours.observe_many(marks.count(RIGHT, 0, ours), marks.count(WRONG, 0, ours))
        sequence.level = bisect_right(LEVELS, self.acceptance_for(sequence))


@cache
def _marks(right: int, drafted: int) -> bytes:
    """Past its first mistake, a draft says nothing of the drafter."""
    return bytes([RIGHT] * right + [WRONG] + [UNSEEN] * drafted)[:drafted]
