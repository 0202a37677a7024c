"""Which draft call may go to one tail replica, and when. All its targets queue here."""

from collections.abc import Hashable
from dataclasses import dataclass

from spectre.gateway.speculation.lending.slowdown_budget import (
    IDLE_SECONDS,
    NativeRequest,
    SlowdownBudget,
)

LENT_SHARE = 0.5  # of the tail's slots, and of its KV pool
CACHE_SECONDS = 60.0  # in which drafts may write that share of the pool once
CACHE_PROTECTION_SECONDS = 300.0  # after the last native request, whose prefix may be wanted again
UNLIMITED = 1 << 40
_TURN_SECONDS = 0.05  # a native step, until one has been seen


@dataclass(frozen=True, slots=True)
class LendingLimits:
    max_slowdown: float = 0.1  # 1: no budget
    draft_steps: int = 10


@dataclass(slots=True, eq=False)
class QueuedCall:
    """A draft call as the scheduler sees it."""

    target: Hashable
    sequences: int
    steps: int  # the draft scheduler may cut them
    seconds: float  # expected
    saved_seconds: float  # the target's seconds that it is expected to save
    is_prefill: bool = False  # it has a prompt that the tail has not cached


class DraftScheduler:
    """A priority queue of draft calls. Call `advance` before anything else, and `grant` after."""

    def __init__(self, limits: LendingLimits) -> None:
        self.budget = SlowdownBudget(limits.max_slowdown)
        self.queue: list[QueuedCall] = []
        self.running: set[QueuedCall] = set()
        self.wake_at: float | None = None  # when `grant` may have more
        self._limits = limits
        self._slots = self._cache = UNLIMITED
        self._cache_debt = 0.0  # tokens written lately
        self._now = self._free_since = 0.0
        self._steps_in_a_row = 0  # drafted since native requests last had the tail to themselves
        self._queued_natives = False
        self._demand: dict[Hashable, int] = {}
        self._skips: dict[Hashable, int] = {}  # grants to others since its own last

    def set_limits(self, limits: LendingLimits) -> None:
        self._limits = limits
        self.budget.share = limits.max_slowdown

    def set_size(self, slots: int | None, cache_tokens: int | None) -> None:
        self._slots, self._cache = slots or UNLIMITED, cache_tokens or UNLIMITED

    def advance(self, now: float) -> None:
        if self._cache_debt and now > self._now:
            refill = (now - self._now) * self._lent(self._cache) / CACHE_SECONDS
            self._cache_debt = max(0.0, self._cache_debt - refill)
        self._now = now
        self.budget.advance(now)

    @property
    def in_flight(self) -> int:
        return sum(call.sequences for call in self.running)

    @property
    def saturated(self) -> bool:
        full = self._queued_natives or self.budget.native_requests >= self._slots
        return full and self._limits.max_slowdown < 1

    @property
    def busy(self) -> bool:
        """Whether calls are being held back, so that no target should wait for one."""
        budget = self.budget
        if self.saturated or budget.share >= 1:
            return self.saturated
        if budget.native_requests:
            return budget.interference > budget.share
        return budget.ready_at(0.0) > self._now

    @property
    def shared(self) -> bool:
        """Whether the tail has, or has just had, native requests."""
        budget = self.budget
        return bool(budget.native_requests) or self._now < budget.last_native + IDLE_SECONDS

    @property
    def targets(self) -> set[Hashable]:
        return set(self._demand)

    def demand(self, target: Hashable, sequences: int) -> None:
        if sequences:
            self._demand[target] = sequences
        else:
            self._demand.pop(target, None)
            self._skips.pop(target, None)

    def room(self, target: Hashable) -> tuple[int, int]:
        """The sequences and tokens that it may keep on the tail: an equal part, or what is left."""
        others = sorted(want for other, want in self._demand.items() if other != target)
        slots = self._lent(self._slots)
        sharing = 1 + len(others)
        tokens = self._lent(self._cache) // sharing
        for want in others:
            if want > slots // sharing:
                break
            slots -= want
            sharing -= 1
        return max(1, slots // sharing), tokens

    def submit(self, call: QueuedCall) -> None:
        self.queue.append(call)

    def release(self, call: QueuedCall, written: int = 0) -> None:
        """Removes a call that has ended or is cancelled. It added `written` tokens to the cache."""
        if call in self.running:
            self.running.remove(call)
            self.budget.drafting = bool(self.running)
            self._free_since = self._now
            self._cache_debt = min(self._cache_debt + written, self._cache)
        elif call in self.queue:
            self.queue.remove(call)

    def native_event(self, native: NativeRequest) -> None:
        if not self.running and native.since >= self._free_since:
            self._steps_in_a_row = 0  # a whole step of its own
        self.budget.event(native)

    def set_direct_load(self, natives: int, queued: bool) -> None:
        """Sets the native requests that bypass the gateway, and whether some wait for a slot."""
        self.budget.direct_requests = natives
        self._queued_natives = queued

    def grant(self) -> list[QueuedCall]:
        """Starts the calls that may run, by priority. None overtakes, or a long one starves."""
        granted: list[QueuedCall] = []
        self.wake_at = None
        while self.queue and (call := self._next()):
            if not self.budget.native_requests:
                self._steps_in_a_row = 0
            elif call.steps > self._limits.draft_steps:
                call.steps = self._limits.draft_steps
            if not self._has_slots(call):
                break
            at = max(self.budget.ready_at(call.seconds), self._turn_ends(call))
            if at > self._now + 1e-6:
                self._wake(at)
                break
            self._start(call)
            granted.append(call)
        return granted

    def _next(self) -> QueuedCall | None:
        candidates = self.queue
        lent = self._lent(self._cache)
        protected = self._now < self.budget.last_native + CACHE_PROTECTION_SECONDS
        if self._cache_debt > lent and protected and self._limits.max_slowdown < 1:
            candidates = [call for call in self.queue if not call.is_prefill]
            if len(candidates) < len(self.queue):
                self._wake(self._now + 0.01 + (self._cache_debt / lent - 1) * CACHE_SECONDS)
        return max(candidates, key=self._priority, default=None)

    def _priority(self, call: QueuedCall) -> float:
        """A call's priority. It doubles each time that its target is skipped, so none starves."""
        value = min(max(call.saved_seconds / max(call.seconds, 1e-3), 0.1), 100.0)
        return value * 2.0 ** min(self._skips.get(call.target, 0), 100)

    def _has_slots(self, call: QueuedCall) -> bool:
        if self.saturated:
            return False
        if self.running and self.budget.native_requests and self.busy:
            return False  # each call is paid for before the next starts
        free = min(self._lent(self._slots), self._slots - self.budget.native_requests)
        return not self.running or self.in_flight + call.sequences <= free

    def _turn_ends(self, call: QueuedCall) -> float:
        """The K-step rule. Where no native answer can be watched, a turn is a length of time."""
        steps = self._steps_in_a_row + call.steps
        if not self.budget.native_requests or steps <= self._limits.draft_steps:
            return self._now
        if self.running:
            return float("inf")
        ends = self._free_since + 2 * (self.budget.usual_itl or _TURN_SECONDS)
        if ends <= self._now + 1e-6:
            self._steps_in_a_row = 0
        return ends

    def _start(self, call: QueuedCall) -> None:
        self.queue.remove(call)
        self.running.add(call)
        self.budget.drafting = True
        self._steps_in_a_row += call.steps
        for target in {other.target for other in self.queue}:
            self._skips[target] = self._skips.get(target, 0) + 1
        self._skips.pop(call.target, None)

    def _wake(self, at: float) -> None:
        if at < float("inf"):
            self.wake_at = min(at, self.wake_at or at)

    @staticmethod
    def _lent(size: int) -> int:
        return max(1, int(size * LENT_SHARE))
