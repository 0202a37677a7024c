"""Times the steps, and says how late the next one can be launched. It reads no clock.

An overlap scheduler launches a step as soon as the one before it starts to run. That is also when
a gateway gets its newest verdict, so every draft would miss its step. Launched just before the
running step ends, it takes the drafts that came meanwhile, and the device is never idle.
"""

from collections import defaultdict, deque

from ..protocol import Step
from .draft_table import DraftTable

RECENT = 8  # steps that the estimates look back on
# A launch is given its longest recent time, with this factor and these seconds to spare. One that
# is late idles the device, while one that is early only misses the last few drafts.
LAUNCH_FACTOR, LAUNCH_MARGIN = 1.25, 0.001


class StepTimer:
    def __init__(self) -> None:
        self._started = 0.0  # the step in flight, or the next one
        self._waited = 0.0
        self._planned_at = 0.0
        self._launches: deque[float] = deque(maxlen=RECENT)
        self._steps: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=RECENT))

    def restart(self, now: float) -> None:
        """After a prefill or a pause, whose time is no part of the next step."""
        self._started = now
        self._waited = 0.0

    def waited(self, seconds: float) -> None:
        self._started += seconds
        self._waited += seconds

    def planned(self, now: float) -> None:
        self._planned_at = now

    def blocked(self, seconds: float) -> None:
        """A launch has had to wait, which a later one would not have."""
        self._planned_at += seconds

    def launched(self, now: float) -> None:
        self.launch_took(now - self._planned_at)

    def launch_took(self, seconds: float) -> None:
        self._launches.append(seconds)

    def ended(self, now: float, batch: int, width: int, rows: int, max_width: int = 0) -> Step:
        """A step's seconds and its wait add up to the time since the last one ended."""
        step = Step(max(0.0, now - self._started), batch, width, rows, self._waited, max_width)
        self._steps[width].append(step.seconds)
        self.restart(now)
        return step

    def came_late(self) -> None:
        """A launch found the device idle, so the steps' times hold our own delay."""
        self._steps.clear()

    def timeout(self, table: DraftTable, now: float, in_flight: int | None) -> float:
        """Seconds to listen for drafts, with a decode step of this width in flight or with none."""
        if in_flight is None:
            return table.wait_timeout(now)
        return self.slack(now, in_flight) if table.expects_drafts() else 0.0

    def slack(self, now: float, width: int) -> float:
        """Seconds until the next step must be scheduled, while one of this width is in flight."""
        if not (self._steps[width] and self._launches):
            return 0.0
        launch = LAUNCH_FACTOR * max(self._launches) + LAUNCH_MARGIN
        return max(0.0, self._started + min(self._steps[width]) - launch - now)
