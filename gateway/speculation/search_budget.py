"""Bounds the time that one step's prompt lookups take, whatever their number and length."""

# Characters compared at most, each in about a nanosecond: a text's length times the pattern's.
STEP_COST = 12_000_000


class SearchBudget:
    """Shared by one target's sequences. When it is short, they take turns."""

    def __init__(self) -> None:
        self.left = STEP_COST
        self.step = 0
        self._turn_began = 0  # the step since which each sequence has had at most one turn
        self._refused = False
        self.suspended = False  # until the next refill

    def refill(self) -> None:
        self.step += 1
        if not self._refused:
            self._turn_began = self.step
        self.left, self._refused, self.suspended = STEP_COST, False, False

    def allows(self, last_served: int) -> bool:
        """For a sequence whose last full search was in that step."""
        if self.suspended or self._turn_began <= last_served < self.step:
            return False
        self._refused |= self.left <= 0
        return self.left > 0
