"""Works out from an engine's load what it runs beside this gateway's own requests."""

from spectre.gateway.speculation.lending.scheduler import DraftScheduler


class DirectLoadEstimator:
    """An engine's figure may be as old as the last look, and so may hold requests of ours that
    have ended since. Where that leaves doubt, the last conclusion stands."""

    def __init__(self) -> None:
        self.last_seen = float("-inf")  # a native request that did not pass through us
        self._calls = self._natives = 0  # now
        self._most_calls = self._most_natives = self._fewest_natives = 0  # since the last look
        self._queued = False
        self._drafted = 0.0
        self._doubted: float | None = None  # seconds drafted before a look that left doubt

    def ours(self, calls: int, natives: int) -> None:
        self._calls, self._natives = calls, natives
        self._most_calls = max(self._most_calls, calls)
        self._most_natives = max(self._most_natives, natives)
        self._fewest_natives = min(self._fewest_natives, natives)

    def look(
        self,
        scheduler: DraftScheduler,
        now: float,
        seconds: float,
        running: int,
        waiting: int,
        drafts: int | None,
    ) -> None:
        """`seconds`: between two looks. `drafts`: anyone's draft calls, if the engine can tell."""
        allowance, total = scheduler.allowance, running + waiting - (drafts or 0)
        unknown = self._most_calls if drafts is None else 0
        least, most = total - unknown - self._most_natives, total - self._fewest_natives
        natives = max(0, least, min(allowance.bypassing, most))
        drafted = min(seconds, allowance.drafted - self._drafted)
        if natives and not allowance.present:
            # It came half way since the last look, on average, unless that one took it for ours.
            unpaid = drafted / 2 if self._doubted is None else drafted + self._doubted
            allowance.charge(unpaid * allowance.harm)
        self._doubted = drafted if not natives and most - unknown > 0 else None
        # Where a native answer is being watched, another gateway's calls show as its stalls. Where
        # we earn nothing, they are paid for by the gateway that does.
        unwatched = allowance.present and len(allowance.natives) == len(allowance.unstarted)
        if unwatched and allowance.income and (drafts or 0) > self._calls:
            allowance.charge(seconds * allowance.harm)
        queued = waiting > self._most_calls
        # A request waits for a moment, too.
        scheduler.saw_bypassing(natives, queued and self._queued)
        self.last_seen = now if natives else self.last_seen
        self._queued, self._drafted = queued, allowance.drafted
        self._most_calls = self._calls
        self._most_natives = self._fewest_natives = self._natives
