"""Which draft call may go to one tail replica, and when. All its targets queue here."""

from collections.abc import Hashable
from dataclasses import dataclass

from spectre.gateway.speculation.lending.slowdown_budget import NativeRequest, SlowdownBudget

LENT_SHARE = 0.5  # of the tail's slots, and of its KV pool
CACHE_SECONDS = 60.0  # in which drafts may write that share of the pool once
CACHE_CARE_SECONDS = 300.0  # after the last native request, whose prefix may be wanted again
UNLIMITED = 1 << 40
_TURN_SECONDS = 0.05  # a native step, until one has been seen


@dataclass(frozen=True, slots=True)
class LendingLimits:
    max_slowdown: float = 0.1  # 1: no budget
    draft_steps: int = 10


@dataclass(slots=True, eq=False)
class QueuedCall:
    """A draft call that wants to go."""

    borrower: Hashable
    sequences: int
    steps: int  # the draft scheduler may cut them
    seconds: float  # expected
    worth: float  # the target's seconds that it is expected to save
    reads: bool = False  # a prompt that the tail has not cached


class DraftScheduler:
    """Call `advance` with the time before anything else, and `grant` after it."""

    def __init__(self, terms: LendingLimits) -> None:
        self.allowance = SlowdownBudget(terms.max_slowdown)
        self.queue: list[QueuedCall] = []
        self.running: set[QueuedCall] = set()
        self.wake_at: float | None = None  # when `grant` may have more
        self._terms = terms
        self._slots = self._cache = UNLIMITED
        self._cache_debt = 0.0  # tokens written lately
        self._now = self._free_since = 0.0
        self._streak = 0  # draft steps since native requests last had the tail to themselves
        self._queued_natives = False
        self._demand: dict[Hashable, int] = {}
        self._passed_over: dict[Hashable, int] = {}  # grants to others since its own last

    def set_terms(self, terms: LendingLimits) -> None:
        self._terms, self.allowance.share = terms, terms.max_slowdown

    def set_size(self, slots: int | None, cache_tokens: int | None) -> None:
        self._slots, self._cache = slots or UNLIMITED, cache_tokens or UNLIMITED

    def advance(self, now: float) -> None:
        refill = max(0.0, now - self._now) * self._lent(self._cache) / CACHE_SECONDS
        self._cache_debt, self._now = max(0.0, self._cache_debt - refill), now
        self.allowance.advance(now)

    @property
    def in_flight(self) -> int:
        return sum(ticket.sequences for ticket in self.running)

    @property
    def saturated(self) -> bool:
        full = self._queued_natives or self.allowance.present >= self._slots
        return full and self._terms.max_slowdown < 1

    @property
    def busy(self) -> bool:
        """Calls are being held back, so no target should wait for one."""
        allowance = self.allowance
        if self.saturated or allowance.share >= 1:
            return self.saturated
        if allowance.present:
            return allowance.harm > allowance.share
        return allowance.ready_at(0.0) > self._now

    @property
    def borrowers(self) -> set[Hashable]:
        return set(self._demand)

    def demand(self, borrower: Hashable, sequences: int) -> None:
        if sequences:
            self._demand[borrower] = sequences
        else:
            self._demand.pop(borrower, None)
            self._passed_over.pop(borrower, None)

    def room(self, borrower: Hashable) -> tuple[int, int]:
        """The sequences and tokens that it may keep on the tail: an equal part, or what is left."""
        others = sorted(want for other, want in self._demand.items() if other != borrower)
        seats, sharing = self._lent(self._slots), 1 + len(others)
        tokens = self._lent(self._cache) // sharing
        for want in others:
            if want > seats // sharing:
                break
            seats, sharing = seats - want, sharing - 1
        return max(1, seats // sharing), tokens

    def submit(self, ticket: QueuedCall) -> None:
        self.queue.append(ticket)

    def release(self, ticket: QueuedCall, written: int = 0) -> None:
        """It has ended, or is no longer wanted. `written`: tokens that it added to the cache."""
        if ticket in self.running:
            self.running.remove(ticket)
            self.allowance.drafting, self._free_since = bool(self.running), self._now
            self._cache_debt = min(self._cache_debt + written, self._cache)
        elif ticket in self.queue:
            self.queue.remove(ticket)

    def native_event(self, native: NativeRequest) -> None:
        if not self.running and native.since >= self._free_since:
            self._streak = 0  # a whole step of its own
        self.allowance.event(native)

    def saw_bypassing(self, natives: int, queued: bool) -> None:
        """From the engine's load. `queued`: native requests are waiting for a slot."""
        self.allowance.bypassing, self._queued_natives = natives, queued

    def grant(self) -> list[QueuedCall]:
        """The most valuable first. Nothing overtakes it, or a long call might never go."""
        granted: list[QueuedCall] = []
        self.wake_at = None
        while ticket := self._next():
            if not self.allowance.present:
                self._streak = 0
            elif ticket.steps > self._terms.draft_steps:
                ticket.steps = self._terms.draft_steps
            if not self._has_slots(ticket):
                break
            at = max(self.allowance.ready_at(ticket.seconds), self._turn_ends(ticket))
            if at > self._now + 1e-6:
                self._wake(at)
                break
            self._start(ticket)
            granted.append(ticket)
        return granted

    def _next(self) -> QueuedCall | None:
        candidates, lent = self.queue, self._lent(self._cache)
        cared_until = self.allowance.last_native + CACHE_CARE_SECONDS
        if self._cache_debt > lent and self._now < cared_until and self._terms.max_slowdown < 1:
            candidates = [ticket for ticket in self.queue if not ticket.reads]
            if len(candidates) < len(self.queue):
                self._wake(self._now + 0.01 + (self._cache_debt / lent - 1) * CACHE_SECONDS)
        return max(candidates, key=self._rank, default=None)

    def _rank(self, ticket: QueuedCall) -> float:
        """Doubles each time that its target is passed over, so that every target gets a turn."""
        value = min(max(ticket.worth / max(ticket.seconds, 1e-3), 0.1), 100.0)
        return value * 2.0 ** min(self._passed_over.get(ticket.borrower, 0), 100)

    def _has_slots(self, ticket: QueuedCall) -> bool:
        if self.saturated:
            return False
        if self.running and self.allowance.present and self.busy:
            return False  # each call is paid for before the next starts
        free = min(self._lent(self._slots), self._slots - self.allowance.present)
        return not self.running or self.in_flight + ticket.sequences <= free

    def _turn_ends(self, ticket: QueuedCall) -> float:
        """The K-step rule. Where no native answer can be watched, a turn is a length of time."""
        if not self.allowance.present or self._streak + ticket.steps <= self._terms.draft_steps:
            return self._now
        if self.running:
            return float("inf")
        ends = self._free_since + 2 * (self.allowance.gap or _TURN_SECONDS)
        if ends <= self._now + 1e-6:
            self._streak = 0
        return ends

    def _start(self, ticket: QueuedCall) -> None:
        self.queue.remove(ticket)
        self.running.add(ticket)
        self.allowance.drafting = True
        self._streak += ticket.steps
        for borrower in {other.borrower for other in self.queue}:
            self._passed_over[borrower] = self._passed_over.get(borrower, 0) + 1
        self._passed_over.pop(ticket.borrower, None)

    def _wake(self, at: float) -> None:
        if at < float("inf"):
            self.wake_at = min(at, self.wake_at or at)

    @staticmethod
    def _lent(size: int) -> int:
        return max(1, int(size * LENT_SHARE))
