"""The slowdown budget of one tail replica: an account of its own users' time.

While native requests run, the account earns the budget's share of each second. A second of
drafting beside them is charged at what it costs them, which is learned from their own answers.
Gateways that carry native requests split each second's earnings by how many of them each has, so
that together they earn the budget once, even where none can see the others' draft calls.
"""

from dataclasses import dataclass

AIM = 0.75  # of the budget. The rest is for what no meter sees: polls, cold caches, estimates
IDLE_SECONDS = 10.0  # with no native request for this long, a debt is forgiven
MAX_DEBT = 0.15  # seconds; beyond it not even the pauses between native requests are lent
STALL = 2.0  # times the usual gap between two events of an answer
_MEMORY = 5.0  # seconds of drafting that the cost is averaged over
_PRIOR = 0.25  # seconds of drafting, taken to have stopped native requests outright


@dataclass(slots=True, eq=False)
class NativeRequest:
    """A request of the tail's own that passes through this gateway."""

    since: float  # when it arrived, or when its last event came
    drafted: float  # the account's `drafted` at that time
    answering: bool = False


class SlowdownBudget:
    def __init__(self, share: float) -> None:
        self.share = share
        self.credit = 0.0  # seconds of delay that may still be caused
        self.most = 0.0  # no more is saved up, or one request would pay for many
        self.drafting = False
        self.drafted = 0.0  # seconds in all with a draft call running
        self.natives: set[NativeRequest] = set()
        self.unstarted: set[NativeRequest] = set()  # those with no token yet
        self.bypassing = 0  # native requests that only the engine's load shows
        self.last_native = float("-inf")
        self.native_seconds = self.delay_seconds = 0.0  # totals, for the metrics
        self.first_token = 0.5  # usual seconds
        self._now = 0.0
        self._last_prefill = self._last_carried = float("-inf")
        self._gaps: dict[int, float] = {}  # usual seconds, by the doubling of native requests
        self._overlap = self._excess = 0.0

    @property
    def present(self) -> int:
        return len(self.natives) + self.bypassing

    @property
    def splits(self) -> bool:
        """Native requests come through here, so the others may come through a gateway like it."""
        return bool(self.natives) or self._now < self._last_carried + IDLE_SECONDS

    @property
    def income(self) -> float:
        """For each second, while native requests are present."""
        return self.share * AIM * (len(self.natives) / self.present if self.splits else 1)

    @property
    def harm(self) -> float:
        """Seconds that native requests lose to a second of drafting."""
        return min(max((self._excess + _PRIOR) / (self._overlap + _PRIOR), 0.02), 2.0)

    @property
    def gap(self) -> float | None:
        return self._gaps.get(self.present.bit_length())

    def advance(self, now: float) -> None:
        passed, self._now = max(0.0, now - self._now), max(now, self._now)
        self.drafted += passed * self.drafting
        if self.present:
            self.last_native = now
            self.native_seconds += passed
            self.credit += passed * self.income
            self.charge(passed * self.drafting * self.harm)
        elif now >= self.last_native + IDLE_SECONDS:
            self.credit = 0.0

    def charge(self, delay: float) -> None:
        self.delay_seconds += delay
        self.credit = min(self.credit - delay, self.most)

    def ready_at(self, seconds: float) -> float:
        """When a call of this length may start, if the native requests stay as they are."""
        if self.share >= 1:
            return self._now
        if not self.present:
            return self._now if self.credit > -MAX_DEBT else self.last_native + IDLE_SECONDS
        if not self.share:
            return float("inf")
        cost = seconds * self.harm
        self.most = 1.25 * cost
        if not self.income:
            return self._now if cost <= self.credit else float("inf")
        at = self._now + max(0.0, cost - self.credit) / self.income
        # A first token waits for one call at most. An answer that is not streamed shows none.
        hit = (n.since for n in self.unstarted if self.drafting or self.drafted > n.drafted)
        return max(at, max(hit, default=float("-inf")) + 3 * self.first_token)

    def arrive(self) -> NativeRequest:
        native = NativeRequest(self._now, self.drafted)
        self.natives.add(native)
        self.unstarted.add(native)
        return native

    def leave(self, native: NativeRequest) -> None:
        self._last_carried = self._now
        self.natives.discard(native)
        self.unstarted.discard(native)

    def event(self, native: NativeRequest) -> None:
        """A piece of its streamed answer has come."""
        began, overlap = native.since, self.drafted - native.drafted
        native.since, native.drafted = self._now, self.drafted
        if not native.answering:
            native.answering, self._last_prefill = True, self._now
            self.unstarted.discard(native)
            self.first_token += 0.1 * (self._now - began - overlap - self.first_token)
        elif began >= self._last_prefill:  # else another's prefill made it long, not a draft
            self._learn(self._now - began, overlap)

    def _learn(self, gap: float, overlap: float) -> None:
        size, usual = self.present.bit_length(), self.gap
        weight = 1 / max(1, len(self.natives) - len(self.unstarted))  # all see the same delay
        if usual is None:
            if not overlap:
                self._gaps[size] = gap
        elif overlap:
            keep = max(0.0, 1 - weight * overlap / _MEMORY)
            self._overlap = self._overlap * keep + weight * overlap
            self._excess = self._excess * keep + weight * (gap - usual)
        else:
            self._gaps[size] += 0.05 * weight * (min(gap, 2 * STALL * usual + 1e-3) - usual)
            if gap > STALL * usual and not self.unstarted:
                self.charge(weight * (gap - usual))  # it may be another gateway's draft call
