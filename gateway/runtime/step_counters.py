"""What one replica's links have done since the status page's history last asked."""

from collections import defaultdict
from collections.abc import Callable

from spectre.engine_patches.protocol import Step
from spectre.gateway.speculation.messages import DraftStats

Counts = defaultdict[str, float]


def no_counts() -> Counts:
    return defaultdict(float)


class StepCounters:
    def __init__(self, step_time: Callable[[float], float], mode: Callable[[], str]) -> None:
        self._step_time, self._mode = step_time, mode
        self._fewest_rows = float("inf")
        self._steps = no_counts()
        self._sources: defaultdict[str, Counts] = defaultdict(no_counts)

    def step(self, step: Step, sequences: int, tokens: int) -> None:
        """Before the planner sees it. A step counts once for each of our sequences in it."""
        counts = self._steps
        counts["steps"] += sequences
        counts["tokens"] += tokens
        counts["batch"] += sequences * step.batch
        counts[self._mode()] += sequences
        if plain := self._plain_seconds(step):
            counts["priced_steps"] += sequences
            counts["plain_seconds"] += tokens * plain
            counts["spent_seconds"] += sequences * (step.seconds + step.waited)
        self._fewest_rows = min(self._fewest_rows, step.rows)

    def tally(self, tally: DraftStats) -> None:
        counts = self._sources[tally.source]
        counts["offered"] += tally.offered
        counts["accepted"] += tally.accepted
        counts["late"] += tally.late

    def take(self) -> tuple[Counts, dict[str, Counts]]:
        """Of the steps, and of the drafts by the tail's URL or LOOKUP."""
        taken = self._steps, self._sources
        self._steps, self._sources = no_counts(), defaultdict(no_counts)
        return taken

    def _plain_seconds(self, step: Step) -> float | None:
        """With one row for each sequence. Below the sizes seen, the planner only hopes."""
        if step.rows <= step.batch:
            return step.seconds
        return self._step_time(step.batch) if step.batch >= self._fewest_rows else None
