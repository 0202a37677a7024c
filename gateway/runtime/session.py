"""Carries out the core's commands for one open link, and feeds it what comes back."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from spectre.engine_patches.protocol import Closed, Verdict
from spectre.gateway import tasks
from spectre.gateway.runtime import backlog
from spectre.gateway.runtime.dispatch import Caller
from spectre.gateway.runtime.link import Announced, Link
from spectre.gateway.runtime.link_metrics import LinkMeter
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.pair import Loan, Pairing
from spectre.gateway.runtime.predictions import Predictions
from spectre.gateway.runtime.prompt_store import PromptStore
from spectre.gateway.runtime.request_hints import Notes
from spectre.gateway.runtime.sequences import Sequences
from spectre.gateway.speculation.controller import Core
from spectre.gateway.speculation.messages import (
    Call,
    Cancel,
    Command,
    Event,
    Offer,
    Owned,
    Send,
    TailsChanged,
    Tally,
)
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.reasons import Reason
from spectre.gateway.vocabulary.base import Vocabulary

COUNT_EVERY = 64  # verdicts between two counts of the answers' tokens


class Driver:
    def __init__(
        self,
        model: str,
        link: Link,
        planner: Planner,
        metrics: DraftMetrics,
        notes: Notes,
        store: PromptStore,
        vocabulary: Callable[[], Vocabulary | None],
    ) -> None:
        planner.set_widths(link.hello.widths)
        self._link, self._planner, self._notes, self._vocabulary = link, planner, notes, vocabulary
        self._core = Core(planner, link.hello.vocab_size)
        self._meter = LinkMeter(model, metrics)
        self._sequences = Sequences(store)
        self._caller = Caller(self, self._sequences.prompts, metrics, self._post)
        self._loans: dict[str, Loan] = {}  # by the tail's URL
        self._offers: tuple[Offer, ...] = ()
        self._predictions = Predictions(self._post)
        self._posted: list[Event] = []
        self._verdicts = 0

    @property
    def sequences(self) -> int:
        return len(self._core.tracks)

    def without_drafts(self) -> Counter[Reason]:
        return self._core.without_drafts() + self._sequences.without_drafts()

    async def run(self) -> None:
        """Until the link fails."""
        try:
            while True:
                for at, (messages, behind) in enumerate(backlog.parts(await self._link.receive())):
                    if at:
                        await asyncio.sleep(0)
                    await self._receive(messages, behind)
        finally:
            self._caller.close()
            self._posted.clear()
            for sequence in self._sequences.prompts:
                self._predictions.close(sequence)
            self._sequences.end()
            for loan in self._loans.values():
                loan.end()
            self._meter.report(0, None)

    def use(self, pairings: Sequence[Pairing]) -> None:
        """After any change in the config, a tail or its load."""
        before, self._loans = self._loans, {}
        wanted = {pairing.watch.tail.endpoint.url: pairing for pairing in pairings}
        for url, loan in before.items():
            if wanted.get(url) == loan.pairing:
                self._loans[url] = loan
            else:
                loan.end()
        # In two steps: a sequence on a loan that is replaced has to start over on it.
        if len(self._loans) < len(before):
            self._handle(*self._new_offers())
        if new := wanted.keys() - self._loans.keys():
            for url in new:
                self._loans[url] = Loan(wanted[url], self._planner, self, self._meter.prefill_rate)
                self._meter.name(url, wanted[url].watch.tail.name)
            self._claim()
        if events := self._new_offers():
            self._handle(*events)

    def _claim(self) -> None:
        for loan in self._loans.values():
            loan.watch.turnstile.demand(self, len(self._sequences.prompts))

    def _new_offers(self) -> list[Event]:
        before, self._offers = self._offers, tuple(loan.offer() for loan in self._loans.values())
        return [] if self._offers == before else [TailsChanged(self._offers)]

    async def _receive(self, messages: Sequence[backlog.Message], behind: bool) -> None:
        before, events = len(self._sequences.prompts), list[Event]()
        for message in messages:
            if isinstance(message, Verdict):
                self._meter.saw(message)
                self._verdicts += 1
                events += [*self._caller.drop_queued(), message] if message.step else [message]
            elif isinstance(message, Closed):
                events.append(self._close(message))
            else:
                events += await self._open(message)
        if len(self._sequences.prompts) != before:
            self._claim()
        self._handle(*events, *([] if behind else self._new_offers()), behind=behind)
        if self._verdicts >= COUNT_EVERY or not self._core.tracks:
            self._verdicts = 0
            self._keep_within_memory()

    async def _open(self, announced: Announced) -> list[Event]:
        sequence, events = announced.sequence, list[Event]()
        if sequence in self._sequences.prompts:
            events.append(self._close(Closed(sequence=sequence, reason="replaced")))
        note = self._notes.announced(announced.tag)
        if (opened := await self._sequences.admit(announced)) is None:
            return events
        self._meter.saw(opened)
        events += [Owned(sequence, note.tenant), opened] if note.tenant else [opened]
        if note.prediction and (vocabulary := self._vocabulary()):
            events += self._predictions.open(sequence, opened.tag, note.prediction, vocabulary)
        return events

    def _close(self, closed: Closed) -> Closed:
        self._meter.saw(closed)
        self._sequences.close(closed.sequence)
        self._predictions.close(closed.sequence)
        for loan in self._loans.values():
            loan.close(closed.sequence)
        return closed

    def _keep_within_memory(self) -> None:
        """Gives up the newest sequence at each message, for as long as the answers do not fit."""
        if (sequence := self._sequences.over_limit(self._core.tracks)) is not None:
            self._handle(self._close(Closed(sequence=sequence, reason="memory")))
            self._sequences.refuse(sequence, "memory_limit")
            self._claim()
            self._verdicts = COUNT_EVERY  # count again at the next message

    def _post(self, *events: Event) -> None:
        """A round visits every sequence, so replies that come together share one."""
        if not self._posted:
            asyncio.get_running_loop().call_soon(self._handle_posted)
        self._posted += events

    def _handle_posted(self) -> None:
        try:
            if self._posted:
                self._handle()
        except Exception as error:
            tasks.report("link", error)

    def _handle(self, *events: Event, behind: bool = False) -> None:
        events, self._posted = (*self._posted, *events), []
        try:
            self._carry_out(self._core.handle(*events, behind=behind))
        except Exception:
            self._link.abort()  # the core may be half way through a change; a new link starts anew
            raise
        self._meter.drafted(events)
        self._meter.report(self.sequences, self._planner.plan.mode)

    def _carry_out(self, commands: Sequence[Command]) -> None:
        for command in commands:
            match command:
                case Send():
                    self._link.send(command.drafts)
                case Call():
                    self._start(command)
                case Cancel():
                    self._caller.cancel(command)
                case Tally():
                    self._meter.tally(command)

    def _start(self, call: Call) -> None:
        loan = self._loans[call.tail]
        if not call.warm:  # its sequences may have moved here, and their old seats be wanted
            for other in self._loans.values():
                for sequence in [s for s in other.streams if not self._is_on(s, other)]:
                    other.close(sequence)
        self._caller.call(call, loan)

    def _is_on(self, sequence: int, loan: Loan) -> bool:
        track = self._core.tracks.get(sequence)
        return track is not None and track.tail == loan.watch.tail.endpoint.url
