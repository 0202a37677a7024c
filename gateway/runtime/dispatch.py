"""Makes one link's draft calls, each when its tail's draft scheduler lets it go."""

import asyncio
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from spectre.gateway.engines.base import DrafterError, DraftRejected
from spectre.gateway.engines.common import draft_by_sequence
from spectre.gateway.failures import causes, tasks
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.pair import DrafterPair
from spectre.gateway.speculation.drafts import DraftResult, Usage
from spectre.gateway.speculation.estimates import OwnTime
from spectre.gateway.speculation.lending.scheduler import QueuedCall
from spectre.gateway.speculation.messages import Call, CallFailed, Cancel, Drafted, Dropped, Event

OPENED_AT_ONCE = 1 << 16  # tokens of new prompts, after which other tasks get a turn

Prompts = Mapping[int, tuple[Sequence[int], str | None]]  # with its cache salt, by sequence


@dataclass(slots=True)
class _Running:
    pair: DrafterPair
    queued: QueuedCall
    turn: asyncio.Future[None]
    own_seconds: float  # that the gateway took to decide on it
    task: asyncio.Task[None] | None = None
    started: float | None = None


class DraftDispatcher:
    def __init__(
        self,
        target: Hashable,
        prompts: Prompts,
        metrics: DraftMetrics,
        handle: Callable[[Event], float | None],
        own_time: OwnTime,
    ) -> None:
        """`handle` returns when it sent drafts to the target, if it did."""
        self._target, self._own_time = target, own_time
        self._prompts, self._metrics, self._handle = prompts, metrics, handle
        self._calls: dict[int, _Running] = {}

    def call(self, call: Call, pair: DrafterPair, since: float) -> None:
        """`since`: when the event came that it follows from."""
        queued = call.queued(self._target)
        turn = pair.tail.queue.submit(queued)
        self._calls[call.call] = running = _Running(pair, queued, turn, time.monotonic() - since)
        running.task = tasks.spawn(self._run(call, running), "draft call", eager=True)

    def cancel(self, cancel: Cancel) -> None:
        running = self._calls.get(cancel.call)
        if running is None:
            return
        self._end(cancel.call, "cancelled" if running.started else "dropped")
        if running.task:
            running.task.cancel()
        if cancel.late and running.started:
            seconds = time.monotonic() - running.started
            asyncio.get_running_loop().call_soon(running.pair.tail.gave_up, seconds)

    def drop_queued(self) -> list[Dropped]:
        """When a step ends: what they go on from is out of date."""
        queued = [number for number, running in self._calls.items() if not running.turn.done()]
        for number in queued:
            self.cancel(Cancel(number))
        return list(map(Dropped, queued))

    def close(self) -> None:
        for number in list(self._calls):
            self.cancel(Cancel(number))

    async def _run(self, call: Call, running: _Running) -> None:
        await running.turn
        pair, running.started = running.pair, time.monotonic()
        try:
            results = await self._draft(call, running)
        except DraftRejected:
            self._end(call.call, "rejected")
            self._handle(CallFailed(call.call, rejected=True))
            return
        except Exception as error:
            if not isinstance(error, DrafterError):
                tasks.report("draft call", error)
                error = DrafterError(causes.describe(error))
            self._end(call.call, "failed")
            if pair.tail.engine is pair.spec.engine:
                pair.tail.failed(error)
            self._handle(CallFailed(call.call))
            return
        seconds = time.monotonic() - running.started
        usage = Usage.total([result.usage for result in results.values()])
        # Not every engine says what it had cached, so after its prefill a prompt is taken to be.
        prefilled = usage.prompt - usage.cached if call.prefill else 0
        self._end(call.call, "ok", prefilled + usage.generated)
        pair.tail.prefill.observe(prefilled, seconds)
        sent = self._handle(Drafted(call.call, results, seconds))
        own = running.own_seconds + (sent - running.started - seconds if sent else 0.0)
        if call.awaited:
            self._own_time.awaited += own
        if sent and not call.prefill:
            self._own_time.observe(len(call.requests), call.branches, own)
        self._count(pair.tail.name, usage, seconds)
        pair.tail.succeeded()

    async def _draft(self, call: Call, running: _Running) -> dict[int, DraftResult]:
        try:
            await self._open(call, running.pair)
            steps = running.queued.steps
            requests = [
                request if request.count <= steps else structs.replace(request, count=steps)
                for request in call.requests
                if request.sequence in self._prompts
            ]
            return await draft_by_sequence(running.pair, requests)
        finally:
            if running.task is None:  # it has ended within its eager start, so within its round
                await asyncio.sleep(0)

    async def _open(self, call: Call, pair: DrafterPair) -> None:
        opened = 0
        for request in call.requests:
            if request.sequence not in pair.sequences and request.sequence in self._prompts:
                prompt, cache_salt = self._prompts[request.sequence]
                pair.open(request.sequence, prompt, cache_salt)
                opened += len(prompt)
                if opened > OPENED_AT_ONCE:
                    opened = 0
                    await asyncio.sleep(0)

    def _count(self, tail: str, usage: Usage, seconds: float) -> None:
        self._metrics.call_seconds.labels(tail).inc(seconds)
        for kind, tokens in structs.asdict(usage).items():
            self._metrics.tail_tokens.labels(tail, kind).inc(tokens)

    def _end(self, number: int, outcome: str, written: int = 0) -> None:
        running = self._calls.pop(number)
        running.pair.tail.queue.release(running.queued, written)
        self._metrics.calls.labels(running.pair.tail.name, outcome).inc()
