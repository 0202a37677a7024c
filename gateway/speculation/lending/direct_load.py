"""Works out from an engine's load what it runs beside this gateway's own requests."""

from spectre.gateway.speculation.lending.scheduler import DraftScheduler


class DirectLoadEstimator:
    """Estimates the native requests that reach a tail without passing through this gateway.

    An engine's figure may be as old as the last poll, and so may hold requests of ours that have
    ended since. Where that makes it ambiguous, the last estimate stands.
    """

    def __init__(self) -> None:
        self.last_seen = float("-inf")  # a native request that did not pass through us
        self._calls = self._natives = 0  # now
        self._most_calls = self._most_natives = self._fewest_natives = 0  # since the last poll
        self._queued = False
        self._draft_seconds = 0.0
        self._ambiguous: float | None = None  # seconds drafted before an ambiguous poll

    def record_own(self, calls: int, natives: int) -> None:
        self._calls, self._natives = calls, natives
        self._most_calls = max(self._most_calls, calls)
        self._most_natives = max(self._most_natives, natives)
        self._fewest_natives = min(self._fewest_natives, natives)

    def observe(
        self,
        scheduler: DraftScheduler,
        now: float,
        seconds: float,
        running: int,
        waiting: int,
        drafts: int | None,
    ) -> None:
        """`seconds`: between two polls. `drafts`: anyone's draft calls, if the engine can tell."""
        budget = scheduler.budget
        total = running + waiting - (drafts or 0)
        unknown = self._most_calls if drafts is None else 0
        least, most = total - unknown - self._most_natives, total - self._fewest_natives
        natives = max(0, least, min(budget.direct_requests, most))
        drafted = min(seconds, budget.draft_seconds - self._draft_seconds)
        if natives and not budget.native_requests:
            # It came half way since the last poll, on average, unless that one took it for ours.
            uncharged = drafted / 2 if self._ambiguous is None else drafted + self._ambiguous
            budget.charge(uncharged * budget.interference)
        self._ambiguous = drafted if not natives and most - unknown > 0 else None
        # Where a native answer is being watched, another gateway's calls show as its stalls. Where
        # we get no refill, they are paid for by the gateway that does.
        unobserved = budget.native_requests and len(budget.natives) == len(budget.prefilling)
        if unobserved and budget.refill_rate and (drafts or 0) > self._calls:
            budget.charge(seconds * budget.interference)
        queued = waiting > self._most_calls
        # A request waits for a moment, too.
        scheduler.set_direct_load(natives, queued and self._queued)
        self.last_seen = now if natives else self.last_seen
        self._queued = queued
        self._draft_seconds = budget.draft_seconds
        self._most_calls = self._calls
        self._most_natives = self._fewest_natives = self._natives
