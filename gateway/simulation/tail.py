"""A tail behind the real draft scheduler. Draft calls hold up its own user."""

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from spectre.gateway.simulation.clock import Clock
from spectre.gateway.simulation.costs import Costs
from spectre.gateway.speculation.lending.scheduler import (
    LENT_SHARE,
    DraftScheduler,
    LendingLimits,
    QueuedCall,
)
from spectre.gateway.speculation.lending.slowdown_budget import NativeRequest
from spectre.gateway.speculation.messages import TailCapacity

NATIVE_TOKENS = 64  # in each answer to its own user
MAX_ROWS = 512  # of a pass, as in a tail's largest decode graph; assumed


@dataclass(slots=True)
class _Call:
    queued: QueuedCall
    answer: Callable[[float], None]
    branches: int
    since: float
    steps: int = 0  # that are done


class Tail:
    def __init__(
        self,
        name: str,
        clock: Clock,
        costs: Costs,
        limits: LendingLimits,
        native_load: float,
        rand: random.Random,
    ) -> None:
        self.name = name
        self.scheduler = DraftScheduler(limits)
        self.listeners: list[Callable[[], None]] = []  # for a change in its capacity
        self.drafting_seconds = 0.0
        self.native_seconds = self.native_work = 0.0  # that its user's tokens took, and needed
        slots = costs.max_sequences and round(costs.max_sequences / LENT_SHARE)
        self.scheduler.set_size(slots, None)
        self._clock, self._costs, self._load, self._rand = clock, costs, native_load, rand
        self._token = max(costs.call(1, 2) - costs.call(1, 1), 1e-4)
        self._answers: dict[QueuedCall, tuple[Callable[[float], None], int]] = {}
        self._running: dict[QueuedCall, _Call] = {}
        self._busy = False
        self._native: NativeRequest | None = None
        self._native_left = 0
        self._state = False, False
        self._wake_at: float | None = None
        if native_load:
            clock.later(self._pause(), self._native_arrives)

    def capacity(self, target: Hashable) -> TailCapacity:
        busy, shared = self._state
        rows = 0 if self._costs.branch_token is None else MAX_ROWS
        return TailCapacity(
            self.name, *self.scheduler.room(target), busy=busy, shared=shared, max_rows=rows
        )

    def submit(self, queued: QueuedCall, answer: Callable[[float], None], branches: int) -> None:
        self._answers[queued] = answer, branches
        self._advance().submit(queued)
        self._settle()

    def release(self, queued: QueuedCall) -> None:
        self._answers.pop(queued, None)
        self._running.pop(queued, None)
        self._advance().release(queued)
        self._settle()

    def _advance(self) -> DraftScheduler:
        self.scheduler.advance(self._clock.now)
        return self.scheduler

    def _settle(self) -> None:
        scheduler, now = self.scheduler, self._clock.now
        for queued in scheduler.grant():
            self._running[queued] = _Call(queued, *self._answers.pop(queued), now)
        if scheduler.wake_at is not None and scheduler.wake_at < (self._wake_at or float("inf")):
            self._wake_at = scheduler.wake_at
            self._clock.later(max(0.001, scheduler.wake_at - now), self._wake)
        state = scheduler.busy, scheduler.shared
        if state != self._state:
            self._state = state
            for listener in self.listeners:
                self._clock.later(0, listener)
        self._serve()

    def _wake(self) -> None:
        self._wake_at = None
        self._advance()
        self._settle()

    def _serve(self) -> None:
        if self._busy:
            return
        if batch := list(self._running.values())[: 1 if self._costs.serial else None]:
            seconds = self._pass_seconds(batch)
            self._busy = True
            self.drafting_seconds += seconds
            self._clock.later(seconds, self._drafted, batch)
        elif self._native:
            self._busy = True
            self._clock.later(self._token, self._native_token, self._native)

    def _pass_seconds(self, batch: list[_Call]) -> float:
        """One token for each call. A call's first pass also has its overhead and its prefills."""
        costs, size = self._costs, sum(call.queued.sequences for call in batch)
        seconds = costs.call(size, 1) - costs.call(size, 0)
        seconds += (costs.branch_token or 0) * sum(call.branches for call in batch if call.steps)
        new = [call.queued for call in batch if not call.steps]
        if new:
            seconds += costs.call(sum(queued.sequences for queued in new), 0)
        if prompts := sum(queued.sequences for queued in new if queued.is_prefill):
            seconds += costs.tail_prefill(prompts)
        return seconds

    def _drafted(self, batch: list[_Call]) -> None:
        for call in batch:
            call.steps += 1
            if call.steps >= call.queued.steps and call.queued in self._running:
                self.release(call.queued)
                call.answer(self._clock.now - call.since)
        self._busy = False
        self._serve()

    def _native_arrives(self) -> None:
        self._native, self._native_left = self._advance().budget.arrive(), NATIVE_TOKENS
        self._settle()

    def _native_token(self, native: NativeRequest) -> None:
        self._busy = False
        if native.answering:
            self.native_seconds += self._clock.now - native.since
            self.native_work += self._token
        self._advance().native_event(native)
        self._native_left -= 1
        if not self._native_left:
            self.scheduler.budget.leave(native)
            self._native = None
            if self._load == 1:
                return self._native_arrives()
            self._clock.later(self._pause(), self._native_arrives)
        self._settle()

    def _pause(self) -> float:
        mean = NATIVE_TOKENS * self._token * (1 - self._load) / self._load
        return mean * self._rand.expovariate(1)
