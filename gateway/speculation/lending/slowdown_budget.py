"""The slowdown budget of one tail replica: a token bucket of its own users' time.

While native requests run, the bucket refills by the budget's share of each second. A second of
drafting beside them is charged at the delay that it causes, which is learned from their inter-token
latency (ITL). Gateways that proxy native requests split the refill by how many of them each has, so
that together they get the budget once, even where none can see the others' draft calls.
"""

from dataclasses import dataclass

USED_SHARE = 0.75  # of the budget. The rest is for what is not measured: polls and cold caches
IDLE_SECONDS = 10.0  # with no native request for this long, a debt is reset
MAX_DEBT = 0.15  # seconds; beyond it not even the pauses between native requests are lent
STALL = 2.0  # times the usual ITL
_MEMORY = 5.0  # seconds of drafting that the cost is averaged over
_PRIOR = 0.25  # seconds of drafting, taken to have stopped native requests outright


@dataclass(slots=True, eq=False)
class NativeRequest:
    """A request of the tail's own that passes through this gateway."""

    since: float  # when it arrived, or when its last event came
    draft_seconds: float  # the budget's `draft_seconds` at that time
    answering: bool = False


class SlowdownBudget:
    def __init__(self, share: float) -> None:
        self.share = share
        self.credit = 0.0  # seconds of delay that may still be caused
        self.max_credit = 0.0  # no more is saved up, or one request would pay for many
        self.drafting = False
        self.draft_seconds = 0.0  # seconds in all with a draft call running
        self.natives: set[NativeRequest] = set()
        self.prefilling: set[NativeRequest] = set()  # those with no token yet
        self.direct_requests = 0  # native requests that only the engine's load shows
        self.last_native = float("-inf")
        self.native_seconds = self.delay_seconds = 0.0  # totals, for the metrics
        self.usual_ttft = 0.5  # seconds
        self._now = 0.0
        self._last_prefill = self._last_proxied = float("-inf")
        self._itls: dict[int, float] = {}  # usual seconds, by log2 of the native requests
        self._overlap = self._excess = 0.0

    @property
    def native_requests(self) -> int:
        return len(self.natives) + self.direct_requests

    @property
    def refill_rate(self) -> float:
        """Credit gained each second, while native requests are present."""
        # Where they come through here, the others may come through other gateways.
        if self.direct_requests and (self.natives or self._now < self._last_proxied + IDLE_SECONDS):
            return self.share * USED_SHARE * len(self.natives) / self.native_requests
        return self.share * USED_SHARE

    @property
    def interference(self) -> float:
        """Seconds that native requests lose to a second of drafting."""
        return min(max((self._excess + _PRIOR) / (self._overlap + _PRIOR), 0.02), 2.0)

    @property
    def usual_itl(self) -> float | None:
        return self._itls.get(self.native_requests.bit_length())

    def advance(self, now: float) -> None:
        passed = max(0.0, now - self._now)
        self._now = max(now, self._now)
        self.draft_seconds += passed * self.drafting
        if self.natives or self.direct_requests:
            self.last_native = now
            self.native_seconds += passed
            self.credit += passed * self.refill_rate
            self.charge(passed * self.interference if self.drafting else 0.0)
        elif now >= self.last_native + IDLE_SECONDS:
            self.credit = 0.0

    def charge(self, delay: float) -> None:
        self.delay_seconds += delay
        self.credit = min(self.credit - delay, self.max_credit)

    def ready_at(self, seconds: float) -> float:
        """When a call of this length may start, if the native requests stay as they are."""
        if self.share >= 1:
            return self._now
        if not self.native_requests:
            return self._now if self.credit > -MAX_DEBT else self.last_native + IDLE_SECONDS
        if not self.share:
            return float("inf")
        cost = seconds * self.interference
        self.max_credit = 1.25 * cost
        if not self.refill_rate:
            return self._now if cost <= self.credit else float("inf")
        at = self._now + max(0.0, cost - self.credit) / self.refill_rate
        # A first token waits for one call at most. An answer that is not streamed shows none.
        hit = [
            native.since
            for native in self.prefilling
            if self.drafting or self.draft_seconds > native.draft_seconds
        ]
        return max(at, max(hit, default=float("-inf")) + 3 * self.usual_ttft)

    def arrive(self) -> NativeRequest:
        native = NativeRequest(self._now, self.draft_seconds)
        self.natives.add(native)
        self.prefilling.add(native)
        return native

    def leave(self, native: NativeRequest) -> None:
        self._last_proxied = self._now
        self.natives.discard(native)
        self.prefilling.discard(native)

    def event(self, native: NativeRequest) -> None:
        """Records a piece of a streamed answer, for the estimates of TTFT and ITL."""
        began = native.since
        overlap = self.draft_seconds - native.draft_seconds
        native.since = self._now
        native.draft_seconds = self.draft_seconds
        if not native.answering:
            native.answering = True
            self._last_prefill = self._now
            self.prefilling.discard(native)
            self.usual_ttft += 0.1 * (self._now - began - overlap - self.usual_ttft)
        elif began >= self._last_prefill:  # else another's prefill made it long, not a draft
            self._learn(self._now - began, overlap)

    def _learn(self, itl: float, overlap: float) -> None:
        size = self.native_requests.bit_length()
        usual = self._itls.get(size)
        weight = 1 / max(1, len(self.natives) - len(self.prefilling))  # all see the same delay
        if usual is None:
            if not overlap:
                self._itls[size] = itl
        elif overlap:
            keep = max(0.0, 1 - weight * overlap / _MEMORY)
            self._overlap = self._overlap * keep + weight * overlap
            self._excess = self._excess * keep + weight * (itl - usual)
        else:
            self._itls[size] += 0.05 * weight * (min(itl, 2 * STALL * usual + 1e-3) - usual)
            if itl > STALL * usual and not self.prefilling:
                self.charge(weight * (itl - usual))  # it may be another gateway's draft call
