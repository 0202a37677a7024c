"""A circuit breaker: when a tail that has failed is tried again, and with how much load."""

from typing import Literal

State = Literal["closed", "open", "trial"]
Signal = Literal["failure", "probed", "proven"]

FIRST_PAUSE, LAST_PAUSE = 0.5, 30.0  # seconds between probes, doubling with each failure
DOWN_PAUSE = 1.0  # at most, between probes that fail: they cost no target anything
TRIAL_CALLS = 3  # for one sequence, and with no target waiting for them
RESET_SECONDS = 30.0  # without a failure, after which one counts as the first
MAX_TIMED_OUT = 5.0  # seconds in calls that were given up, with no answer between

_NEXT: dict[tuple[State, Signal], State] = {
    ("closed", "failure"): "open",
    ("trial", "failure"): "open",
    ("open", "probed"): "trial",
    ("trial", "proven"): "closed",
}


class Breaker:
    def __init__(self) -> None:
        self.state: State = "open"
        self.pause = 0.0  # before the next probe
        self._failures = 0
        self._answers = 0
        self._timed_out = 0.0
        self._since = 0.0

    def probed(self, now: float) -> None:
        self._move("probed", now)
        if not self._failures:  # nothing speaks against it
            self._move("proven", now)

    def failed(self, now: float) -> None:
        if self.state == "open":
            self.pause = min(max(2 * self.pause, FIRST_PAUSE), DOWN_PAUSE)
            return
        if now - self._since > RESET_SECONDS:  # on trial too: there may have been no calls
            self._failures = 0
        self.pause = min(FIRST_PAUSE * 2 ** min(self._failures, 16), LAST_PAUSE)
        self._failures += 1
        self._move("failure", now)

    def answered(self, now: float) -> None:
        self._answers += 1
        self._timed_out = 0.0
        if self._answers >= TRIAL_CALLS:
            self._move("proven", now)

    def gave_up(self, seconds: float) -> bool:
        """A call was cancelled for being late. True if that now counts as a failure."""
        self._timed_out += seconds
        return self._timed_out > MAX_TIMED_OUT

    def _move(self, signal: Signal, now: float) -> None:
        if state := _NEXT.get((self.state, signal)):
            self.state = state
            self._since = now
            self._answers = 0
            self._timed_out = 0.0
