"""Bounds the time that one step's prompt lookups take, whatever their number and length."""

from math import ceil

# Characters compared at most, each in about a nanosecond: a text's length times the pattern's.
STEP_COST = 12_000_000
# Searching at every token takes about 50 µs a sequence and step. These many take 3% of the step.
SEQUENCES_PER_SECOND = 600
LEAST_SEQUENCES = 16


class SearchBudget:
    """Shared by one target's sequences. When it is short, they take turns."""

    def __init__(self) -> None:
        self.left = STEP_COST
        self.step = 0
        # Steps from one search to the next, for a sequence that has a tail and is not copying.
        # At 1, all sequences are searched at every token.
        self.period = 1
        self._turn_began = 0  # the step since which each sequence has had at most one full search
        self._refused = False

    def refill(self, sequences: int = 1, step_seconds: float = 0.0) -> None:
        self.step += 1
        turns = max(LEAST_SEQUENCES, SEQUENCES_PER_SECOND * step_seconds)
        self.period = ceil(sequences / turns) or 1
        if not self._refused:
            self._turn_began = self.step
        self.left = STEP_COST
        self._refused = False

    def allows(self, last_served: int) -> bool:
        """Whether to search the whole of long texts, for a sequence that last did in that step."""
        if self._turn_began <= last_served < self.step:
            return False
        self._refused |= self.left <= 0
        return self.left > 0
