"""Carries out the core's commands for one open link, and feeds it what comes back."""

import asyncio
import contextlib
from array import array
from collections.abc import Callable, Mapping, Sequence

from spectre.engine_patches.protocol import Closed, Opened, Verdict

from .caller import Caller
from .draft_metrics import DraftMetrics
from .drafters.base import DrafterError
from .link import Link
from .link_meter import LinkMeter
from .loan import Loan, Pairing
from .note import Note
from .speculation.core import Core
from .speculation.messages import (
    MAX_SEQUENCES,
    Call,
    Cancel,
    Event,
    Offer,
    Owned,
    Predicted,
    Send,
    TailsChanged,
    Tally,
)
from .speculation.planner import Planner
from .vocabulary.base import Vocabulary, VocabularyError


class Driver:
    def __init__(
        self,
        model: str,
        link: Link,
        planner: Planner,
        metrics: DraftMetrics,
        notes: Mapping[str, Note],
        vocabulary: Callable[[], Vocabulary | None],
    ) -> None:
        planner.set_widths(link.hello.widths)
        self._link, self._planner, self._notes, self._vocabulary = link, planner, notes, vocabulary
        self._core = Core(planner, link.hello.vocab_size)
        self._meter = LinkMeter(model, metrics)
        self._prompts: dict[int, tuple[array[int], str | None]] = {}
        self._caller = Caller(self, self._prompts, metrics, self._handle)
        self._loans: dict[str, Loan] = {}  # by the tail's URL
        self._offers: tuple[Offer, ...] = ()
        self._predictions: dict[int, asyncio.Task[None]] = {}

    @property
    def sequences(self) -> int:
        return len(self._core.tracks)

    async def run(self) -> None:
        """Until the link fails."""
        try:
            while True:
                before, events = len(self._prompts), []
                for message in await self._link.receive():
                    events += self._note(message)
                if len(self._prompts) != before:
                    self._claim()
                self._handle(*events, *self._new_offers())
        finally:
            self._caller.close()
            for task in self._predictions.values():
                task.cancel()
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
            loan.watch.turnstile.demand(self, len(self._prompts))

    def _new_offers(self) -> list[Event]:
        before, self._offers = self._offers, tuple(loan.offer() for loan in self._loans.values())
        return [] if self._offers == before else [TailsChanged(self._offers)]

    def _note(self, message: Opened | Verdict | Closed) -> list[Event]:
        self._meter.saw(message)
        if isinstance(message, Verdict):
            return [*self._caller.drop_queued(), message] if message.step else [message]
        sequence = message.sequence
        self._prompts.pop(sequence, None)
        if task := self._predictions.pop(sequence, None):
            task.cancel()
        for loan in self._loans.values():
            loan.close(sequence)
        if isinstance(message, Closed) or len(self._prompts) >= MAX_SEQUENCES:
            return [message]
        self._prompts[sequence] = array("q", message.prompt), message.cache_salt
        note = self._notes.get(message.tag, Note())
        if note.prediction and (vocabulary := self._vocabulary()):
            predicting = self._predict(sequence, note.prediction, vocabulary)
            self._predictions[sequence] = asyncio.create_task(predicting)
        return [Owned(sequence, note.tenant), message] if note.tenant else [message]

    async def _predict(self, sequence: int, text: str, vocabulary: Vocabulary) -> None:
        with contextlib.suppress(DrafterError, VocabularyError):
            self._handle(Predicted(sequence, tuple(await vocabulary.encode(text))))

    def _handle(self, *events: Event) -> None:
        for command in self._core.handle(*events):
            match command:
                case Send():
                    self._link.send(command.drafts)
                case Call():
                    self._start(command)
                case Cancel():
                    self._caller.cancel(command)
                case Tally():
                    self._meter.tally(command)
        self._meter.drafted(events)
        self._meter.report(self.sequences, self._planner.plan.mode)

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
