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

# Between two polls of the engine's load, while a target has sequences.
POLL_SECONDS, FAST_POLL_SECONDS = 0.25, 0.1
# Each poll takes time from the users that it sees, and drafts are on their budget already.
BUSY_POLL_SECONDS = 0.5


class TailQueue:
    def __init__(self, name: str, metrics: DraftMetrics, changed: Callable[[], None]) -> None:
        self.scheduler = DraftScheduler(LendingLimits())
        self.busy = self.shared = False
        self._changed = changed
        self._engine: Engine | None = None
        self._direct_load = DirectLoadEstimator()
        self._grants: dict[QueuedCall, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._has_demand = asyncio.Event()
        self._counted = 0.0, 0.0
        self._native_seconds = metrics.native_seconds.labels(name)
        self._delay_seconds = metrics.delay_seconds.labels(name)
        self.task = keep_running(self._poll, "tail load")

    def set_engine(self, engine: Engine) -> None:
        self._engine = engine
        self.scheduler.set_size(engine.facts.slots, engine.facts.cache_tokens)

    def set_limits(self, limits: LendingLimits) -> None:
        self._advance().set_limits(limits)
        self._settle()

    def demand(self, target: Hashable, sequences: int) -> None:
        others = self.scheduler.targets - {target}
        self.scheduler.demand(target, sequences)
        if not (others or sequences):
            self._has_demand.clear()
        elif not self._has_demand.is_set():
            self._has_demand.set()
            self._wake()
        if others:  # their capacity has changed
            asyncio.get_running_loop().call_soon(self._changed)

    def submit(self, call: QueuedCall) -> asyncio.Future[None]:
        """Returns a future that is done when the call may start. `release` has to follow."""
        self._grants[call] = grant = asyncio.get_running_loop().create_future()
        self._advance().submit(call)
        self._settle()
        return grant

    def release(self, call: QueuedCall, written: int = 0) -> None:
        self._grants.pop(call, None)
        self._advance().release(call, written)
        self._settle()

    def native_arrives(self) -> NativeRequest:
        native = self._advance().budget.arrive()
        self._settle()
        return native

    def native_answers(self, native: NativeRequest) -> None:
        self._advance().native_event(native)
        if self._grants:
            self._settle()

    def native_leaves(self, native: NativeRequest) -> None:
        self._advance().budget.leave(native)
        self._settle()

    def status(self) -> dict[str, object]:
        scheduler = self._advance()
        native_requests = scheduler.budget.native_requests
        state = "saturated" if scheduler.saturated else "busy" if native_requests else "idle"
        return {"load": state, "native_requests": native_requests}

    def _advance(self) -> DraftScheduler:
        self.scheduler.advance(time.monotonic())
        return self.scheduler

    def _settle(self) -> None:
        self._count()
        if not (self._has_demand.is_set() or self._grants):
            return  # nothing is to be granted, and nobody reads `busy`
        scheduler = self.scheduler
        loop = asyncio.get_running_loop()
        for call in scheduler.grant():
            if not (grant := self._grants.pop(call)).done():
                grant.set_result(None)
        self._direct_load.record_own(scheduler.in_flight, len(scheduler.budget.natives))
        if self._timer:
            self._timer.cancel()
        if scheduler.wake_at is not None:  # timers are only good to a millisecond
            delay = max(0.001, scheduler.wake_at - time.monotonic())
            self._timer = loop.call_later(delay, self._wake)
        state = scheduler.busy, scheduler.shared
        if state != (self.busy, self.shared):
            self.busy, self.shared = state
            loop.call_soon(self._changed)

    def _wake(self) -> None:
        self._advance()
        self._settle()

    def _count(self) -> None:
        budget = self.scheduler.budget
        native, delay = self._counted
        if budget.native_seconds > native:
            self._native_seconds.inc(budget.native_seconds - native)
        if budget.delay_seconds > delay:
            self._delay_seconds.inc(budget.delay_seconds - delay)
        self._counted = budget.native_seconds, budget.delay_seconds

    async def _poll(self) -> None:
        budget = self.scheduler.budget
        pause = POLL_SECONDS
        while True:
            if not self._has_demand.is_set():
                self._observe_load(None, 0.0)
                await self._has_demand.wait()
            began = time.monotonic()
            load = None
            if self._engine and budget.share < 1:
                with contextlib.suppress(DrafterError):
                    load = await self._engine.load()
            self._observe_load(load, pause)
            recent_direct = began < self._direct_load.last_seen + IDLE_SECONDS
            pause = FAST_POLL_SECONDS if recent_direct else POLL_SECONDS
            if budget.direct_requests or (budget.native_requests and not recent_direct):
                pause = BUSY_POLL_SECONDS
            await asyncio.sleep(pause)

    def _observe_load(self, load: Load | None, seconds: float) -> None:
        load = load or Load(0)
        self._direct_load.observe(
            self._advance(), time.monotonic(), seconds, load.running, load.waiting, load.drafts
        )
        self._settle()
