"""A tail behind the real draft scheduler. Draft calls share its steps, and hold up its own user."""

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

from spectre.gateway.simulation.clock import Clock
from spectre.gateway.speculation.lending.scheduler import (
    LENT_SHARE,
    DraftScheduler,
    LendingLimits,
    QueuedCall,
)
from spectre.gateway.speculation.lending.slowdown_budget import IDLE_SECONDS, NativeRequest
from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.profile import Profile

NATIVE_TOKENS = 64  # in each answer to its own user


@dataclass(slots=True)
class _Call:
    ticket: QueuedCall
    answer: Callable[[float], None]
    since: float
    steps: int = 0  # that are done


class Tail:
    def __init__(
        self,
        name: str,
        clock: Clock,
        profile: Profile,
        terms: LendingLimits,
        native_load: float,
        rand: random.Random,
    ) -> None:
        self.name, self.scheduler = name, DraftScheduler(terms)
        self.listeners: list[Callable[[], None]] = []  # for a change in what it offers
        self.drafting_seconds = 0.0
        self.native_seconds = self.native_work = 0.0  # that its user's tokens took, and needed
        self.scheduler.set_size(profile.seats and round(profile.seats / LENT_SHARE), None)
        self._clock, self._load, self._rand = clock, native_load, rand
        self._call_seconds = cache(profile.call)
        self._token = max(profile.call(1, 2) - profile.call(1, 1), 1e-4)
        self._answers: dict[QueuedCall, Callable[[float], None]] = {}
        self._running: dict[QueuedCall, _Call] = {}
        self._busy = False
        self._native: NativeRequest | None = None
        self._native_left = 0
        self._state = False, False
        self._wake_at: float | None = None
        if native_load:
            clock.later(self._pause(), self._native_arrives)

    def offer(self, borrower: Hashable) -> TailCapacity:
        busy, shared = self._state
        return TailCapacity(self.name, *self.scheduler.room(borrower), busy=busy, shared=shared)

    def submit(self, ticket: QueuedCall, answer: Callable[[float], None]) -> None:
        self._answers[ticket] = answer
        self._advance().submit(ticket)
        self._settle()

    def release(self, ticket: QueuedCall) -> None:
        self._answers.pop(ticket, None)
        self._running.pop(ticket, None)
        self._advance().release(ticket)
        self._settle()

    def _advance(self) -> DraftScheduler:
        self.scheduler.advance(self._clock.now)
        return self.scheduler

    def _settle(self) -> None:
        scheduler, now = self.scheduler, self._clock.now
        for ticket in scheduler.grant():
            self._running[ticket] = _Call(ticket, self._answers.pop(ticket), now)
        if scheduler.wake_at is not None and scheduler.wake_at < (self._wake_at or float("inf")):
            self._wake_at = scheduler.wake_at
            self._clock.later(max(0.001, scheduler.wake_at - now), self._wake)
        state = scheduler.busy, now < scheduler.allowance.last_native + IDLE_SECONDS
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
        if batch := list(self._running.values()):
            size = sum(call.ticket.sequences for call in batch)
            seconds = self._call_seconds(size, 1) - self._call_seconds(size, 0)
            if new := sum(call.ticket.sequences for call in batch if not call.steps):
                seconds += self._call_seconds(new, 0)
            self._busy, self.drafting_seconds = True, self.drafting_seconds + seconds
            self._clock.later(seconds, self._drafted, batch)
        elif self._native:
            self._busy = True
            self._clock.later(self._token, self._native_token, self._native)

    def _drafted(self, batch: list[_Call]) -> None:
        for call in batch:
            call.steps += 1
            if call.steps >= call.ticket.steps and call.ticket in self._running:
                self.release(call.ticket)
                call.answer(self._clock.now - call.since)
        self._busy = False
        self._serve()

    def _native_arrives(self) -> None:
        self._native, self._native_left = self._advance().allowance.arrive(), NATIVE_TOKENS
        self._settle()

    def _native_token(self, native: NativeRequest) -> None:
        self._busy = False
        if native.answering:
            self.native_seconds += self._clock.now - native.since
            self.native_work += self._token
        self._advance().native_event(native)
        self._native_left -= 1
        if not self._native_left:
            self.scheduler.allowance.leave(native)
            self._native = None
            if self._load == 1:
                return self._native_arrives()
            self._clock.later(self._pause(), self._native_arrives)
        self._settle()

    def _pause(self) -> float:
        mean = NATIVE_TOKENS * self._token * (1 - self._load) / self._load
        return mean * self._rand.expovariate(1)
