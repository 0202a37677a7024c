"""Carries out the core's commands for one open link, and feeds it what comes back."""

import asyncio
import logging
import time
from array import array
from dataclasses import dataclass, field

from prometheus_client import Counter

from spectre.engine_patches.protocol import Closed, Opened, Verdict

from .draft_metrics import DraftMetrics
from .drafters.base import Drafter, DrafterError, DraftRejected, EngineFacts, Request
from .link import Link
from .speculation.core import MAX_SEQUENCES, Core
from .speculation.messages import (
    Call,
    CallFailed,
    Cancel,
    Drafted,
    Event,
    Send,
    TailsChanged,
    Tally,
)
from .speculation.planner import Planner
from .tails import TailWatch

logger = logging.getLogger(__name__)


@dataclass
class _Loan:
    """A tail as it was when last probed, and the sequences that are open on it."""

    watch: TailWatch
    facts: EngineFacts
    drafter: Drafter
    streams: set[int] = field(default_factory=set)


class Driver:
    def __init__(self, model: str, link: Link, planner: Planner, metrics: DraftMetrics) -> None:
        planner.set_widths(link.hello.widths)
        self._model, self._link, self._planner, self._metrics = model, link, planner, metrics
        self._core = Core(planner, link.hello.vocab_size)
        self._prompts: dict[int, tuple[array[int], str | None]] = {}
        self._loans: dict[str, _Loan] = {}
        self._sources: dict[str, str] = {}  # the drafter's name for each tail's URL
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._reported: tuple[int, str | None] = 0, None

    @property
    def sequences(self) -> int:
        return len(self._core.tracks)

    async def run(self) -> None:
        """Until the link fails."""
        try:
            while True:
                messages = await self._link.receive()
                for message in messages:
                    self._note(message)
                self._handle(*messages)
        finally:
            for task in self._calls.values():
                task.cancel()
            self._report(0, None)

    def use(self, watches: list[TailWatch]) -> None:
        loans = {}
        for watch in watches:
            if facts := watch.facts:
                url = watch.tail.endpoint.url
                known = self._loans.get(url)
                same = known is not None and known.facts is facts
                loans[url] = known if known and same else _Loan(watch, facts, watch.drafter(facts))
                self._sources[url] = watch.tail.name
                for counter in self._counters():
                    counter.labels(self._model, watch.tail.name)  # so that it shows as 0
        self._loans = loans
        self._handle(TailsChanged(tuple(loans)))

    def _note(self, message: Opened | Verdict | Closed) -> None:
        if isinstance(message, Verdict):
            if step := message.step:
                metrics, model, count = self._metrics, self._model, len(message.commits)
                metrics.steps.labels(model).inc(count)
                metrics.tokens.labels(model).inc(sum(len(c.tokens) for c in message.commits))
                metrics.step_seconds.labels(model).inc(count * step.seconds)
                metrics.wait_seconds.labels(model).inc(count * step.waited)
            return
        self._prompts.pop(message.sequence, None)
        for loan in self._loans.values():
            loan.streams.discard(message.sequence)
            loan.drafter.close(message.sequence)
        if isinstance(message, Opened) and len(self._prompts) < MAX_SEQUENCES:
            self._prompts[message.sequence] = array("q", message.prompt), message.cache_salt

    def _handle(self, *events: Event) -> None:
        for command in self._core.handle(*events):
            match command:
                case Send():
                    self._link.send(command.drafts)
                case Call():
                    call = self._call(command, self._loans[command.tail])
                    self._calls[command.call] = asyncio.create_task(call)
                case Cancel():
                    self._calls.pop(command.call).cancel()
                case Tally():
                    counts = command.offered, command.accepted, command.late, command.rollbacks
                    for counter, count in zip(self._counters(), counts, strict=True):
                        if count:
                            counter.labels(self._model, self._sources[command.tail]).inc(count)
        self._report(self.sequences, self._planner.plan.mode)

    async def _call(self, call: Call, loan: _Loan) -> None:
        source, started, outcome = loan.watch.tail.name, time.monotonic(), "cancelled"
        asks = [ask for ask in call.asks if ask.sequence in self._prompts]
        try:
            for ask in asks:
                if ask.sequence not in loan.streams:
                    loan.streams.add(ask.sequence)
                    loan.drafter.open(ask.sequence, *self._prompts[ask.sequence])
            requests = [Request(ask.sequence, ask.continuation, ask.count) for ask in asks]
            replies = await loan.drafter.draft(requests)
            seconds, outcome = time.monotonic() - started, "ok"
            guesses = {ask.sequence: guess for ask, guess in zip(asks, replies, strict=True)}
            tokens = {sequence: guess.tokens for sequence, guess in guesses.items()}
            confidences = {sequence: guess.confidences for sequence, guess in guesses.items()}
            event: Event = Drafted(call.call, tokens, seconds, confidences)
            self._metrics.call_seconds.labels(source).inc(seconds)
            loan.watch.succeeded()
        except DraftRejected:
            event, outcome = CallFailed(call.call, rejected=True), "rejected"
        except Exception as error:
            if not isinstance(error, DrafterError):
                logger.exception("a draft call to %s broke", source)
            event, outcome = CallFailed(call.call), "failed"
            loan.watch.failed(error)
        finally:
            self._metrics.calls.labels(source, outcome).inc()
        del self._calls[call.call]
        self._handle(event)

    def _counters(self) -> tuple[Counter, ...]:
        metrics = self._metrics
        return metrics.offered, metrics.accepted, metrics.late, metrics.rollbacks

    def _report(self, sequences: int, mode: str | None) -> None:
        """The gauges sum over a model's replicas, so each link adds only its change."""
        before, old_mode = self._reported
        self._reported = sequences, mode
        if sequences != before:
            self._metrics.sequences.labels(self._model).inc(sequences - before)
        if mode != old_mode:
            for name, change in ((old_mode, -1), (mode, 1)):
                if name:
                    self._metrics.mode.labels(self._model, name).inc(change)
