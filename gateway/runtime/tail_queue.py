"""Runs one tail replica's draft scheduler on the clock: timers, load polls and native requests."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable

from spectre.gateway.engines.base import DrafterError, Engine, Load
from spectre.gateway.failures.tasks import keep_running
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.speculation.lending.direct_load import DirectLoadEstimator
from spectre.gateway.speculation.lending.scheduler import DraftScheduler, LendingLimits, QueuedCall
from spectre.gateway.speculation.lending.slowdown_budget import IDLE_SECONDS, NativeRequest

# Between two looks at the engine's load, while a target has sequences.
POLL_SECONDS, WARY_POLL_SECONDS = 0.25, 0.1
# Each look takes time from the users that it sees, and drafts are on their budget already.
BUSY_POLL_SECONDS = 0.5


class TailQueue:
    def __init__(self, name: str, metrics: DraftMetrics, changed: Callable[[], None]) -> None:
        self.scheduler = DraftScheduler(LendingLimits())
        self.busy = self.shared = False
        self._changed = changed
        self._engine: Engine | None = None
        self._bypass = DirectLoadEstimator()
        self._turns: dict[QueuedCall, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wanted = asyncio.Event()
        self._counted = 0.0, 0.0
        self._counters = metrics.native_seconds.labels(name), metrics.delay_seconds.labels(name)
        self.task = keep_running(self._poll, "tail load")

    def set_engine(self, engine: Engine) -> None:
        self._engine = engine
        self.scheduler.set_size(engine.facts.slots, engine.facts.cache_tokens)

    def set_terms(self, terms: LendingLimits) -> None:
        self._advance().set_terms(terms)
        self._settle()

    def demand(self, borrower: Hashable, sequences: int) -> None:
        others = self.scheduler.borrowers - {borrower}
        self.scheduler.demand(borrower, sequences)
        self._wanted.set() if others or sequences else self._wanted.clear()
        if others:  # their room has changed
            asyncio.get_running_loop().call_soon(self._changed)

    def submit(self, ticket: QueuedCall) -> asyncio.Future[None]:
        """Done when the call may go. Whatever happens, `release` has to follow."""
        self._turns[ticket] = turn = asyncio.get_running_loop().create_future()
        self._advance().submit(ticket)
        self._settle()
        return turn

    def release(self, ticket: QueuedCall, written: int = 0) -> None:
        self._turns.pop(ticket, None)
        self._advance().release(ticket, written)
        self._settle()

    def native_arrives(self) -> NativeRequest:
        native = self._advance().allowance.arrive()
        self._settle()
        return native

    def native_answers(self, native: NativeRequest) -> None:
        self._advance().native_event(native)
        if self._turns:
            self._settle()

    def native_leaves(self, native: NativeRequest) -> None:
        self._advance().allowance.leave(native)
        self._settle()

    def status(self) -> dict[str, object]:
        scheduler = self._advance()
        present = scheduler.allowance.present
        state = "saturated" if scheduler.saturated else "busy" if present else "idle"
        return {"load": state, "native_requests": present}

    def _advance(self) -> DraftScheduler:
        self.scheduler.advance(time.monotonic())
        return self.scheduler

    def _settle(self) -> None:
        scheduler, loop, now = self.scheduler, asyncio.get_running_loop(), time.monotonic()
        for ticket in scheduler.grant():
            if not (turn := self._turns.pop(ticket)).done():
                turn.set_result(None)
        self._bypass.ours(scheduler.in_flight, len(scheduler.allowance.natives))
        if self._timer:
            self._timer.cancel()
        if scheduler.wake_at is not None:  # timers are only good to a millisecond
            self._timer = loop.call_later(max(0.001, scheduler.wake_at - now), self._wake)
        present = bool(scheduler.allowance.present)
        state = scheduler.busy, present or now < scheduler.allowance.last_native + IDLE_SECONDS
        if state != (self.busy, self.shared):
            self.busy, self.shared = state
            loop.call_soon(self._changed)
        self._count()

    def _wake(self) -> None:
        self._advance()
        self._settle()

    def _count(self) -> None:
        totals = self.scheduler.allowance.native_seconds, self.scheduler.allowance.delay_seconds
        for counter, total, counted in zip(self._counters, totals, self._counted, strict=True):
            if total > counted:
                counter.inc(total - counted)
        self._counted = totals

    async def _poll(self) -> None:
        pause = POLL_SECONDS
        while True:
            if not self._wanted.is_set():
                self._saw(None, 0.0)
                await self._wanted.wait()
            began, load = time.monotonic(), None
            if self._engine and self.scheduler.allowance.share < 1:
                with contextlib.suppress(DrafterError):
                    load = await self._engine.load()
            self._saw(load, pause)
            wary = began < self._bypass.last_seen + IDLE_SECONDS
            pause = WARY_POLL_SECONDS if wary else POLL_SECONDS
            if self.scheduler.allowance.bypassing or (
                self.scheduler.allowance.present and not wary
            ):
                pause = BUSY_POLL_SECONDS
            await asyncio.sleep(pause)

    def _saw(self, load: Load | None, seconds: float) -> None:
        load = load or Load(0)
        self._bypass.look(
            self._advance(), time.monotonic(), seconds, load.running, load.waiting, load.drafts
        )
        self._settle()
