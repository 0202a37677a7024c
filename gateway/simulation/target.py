"""One target and its gateway: the real controller, between a simulated engine and its tails."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from spectre.engine_patches.protocol import Draft, Step, Verdict
from spectre.gateway.simulation.answers import VOCAB_SIZE, Answer
from spectre.gateway.simulation.clock import Clock
from spectre.gateway.simulation.engine import Engine, Told
from spectre.gateway.simulation.tail import Tail
from spectre.gateway.speculation.controller import Controller
from spectre.gateway.speculation.lending.scheduler import QueuedCall
from spectre.gateway.speculation.messages import (
    Call,
    Cancel,
    Drafted,
    Dropped,
    Event,
    Send,
    Settings,
    TailCapacity,
    TailsChanged,
)
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.policy import is_padded
from spectre.gateway.speculation.profile import Profile

JITTER = 0.03  # of a step's time
ROW_BUDGET = 640  # the plugin's, for a padded step with drafts


class Target:
    def __init__(
        self,
        clock: Clock,
        profile: Profile,
        settings: Settings,
        tails: Sequence[Tail],
        streams: int,
        answer: Callable[[], Answer],
        rand: random.Random,
    ) -> None:
        self.spent = Counter[str]()  # rounds, tokens and rows
        self.ended = 0.0  # the last round
        self._clock, self._profile, self._rand = clock, profile, rand
        self._tails = {tail.name: tail for tail in tails}
        self._one_way = profile.round_trip_ms / 2000
        self._engine = Engine(profile.widths)
        self._streams, self._answer = streams, answer
        padded = is_padded(sorted(set(profile.widths)))
        fitting = (width for width in profile.widths if width * streams <= ROW_BUDGET or not padded)
        self._max_width = max(fitting, default=1)
        planner = Planner(settings)
        planner.set_widths(profile.widths)
        self._controller = Controller(planner, VOCAB_SIZE)
        self._offers: tuple[TailCapacity, ...] = ()
        self._calls: dict[int, tuple[Tail, QueuedCall]] = {}
        self._stepping = False
        for tail in tails:
            tail.scheduler.demand(self, streams)
            tail.listeners.append(self._tails_changed)
        clock.later(0, self._hear, self._fill(rand.random))
        clock.later(rand.random() * profile.step(streams), self._try_step)

    def _try_step(self) -> None:
        if self._stepping:
            return
        waited = self._clock.now - self.ended
        if patience := self._engine.patience(waited):
            return self._clock.later(patience, self._try_step)
        width, rows = self._engine.begin()
        seconds = self._profile.step(rows) * self._rand.uniform(1 - JITTER, 1 + JITTER)
        self._stepping = True
        step = Step(seconds, len(self._engine.streams), width, rows, waited, self._max_width)
        self._clock.later(seconds, self._stepped, step)

    def _stepped(self, step: Step) -> None:
        tokens, told = self._engine.end(step)
        self.spent.update(rounds=1, tokens=tokens, rows=step.rows)
        self.ended, self._stepping = self._clock.now, False
        self._clock.later(self._one_way, self._hear, told + self._fill(lambda: 0.0))
        self._try_step()

    def _fill(self, done: Callable[[], float]) -> Told:
        """`done`: a share of each answer. With some of it, they do not all end together."""
        told = Told()
        while len(self._engine.streams) < self._streams:
            answer = self._answer()
            position = int(done() * (len(answer.tokens) - 1))
            number, opened = self._engine.open(answer, position)
            told += opened, self._engine.join(number, answer, position)
        return told

    def _receive(self, drafts: Sequence[Draft]) -> None:
        self._engine.offer(drafts)
        self._try_step()

    def _hear(self, told: Told) -> None:
        dropped = []
        if isinstance(told[0], Verdict):
            dropped = [
                n for n, (tail, ticket) in self._calls.items() if ticket in tail.scheduler.queue
            ]
            for number in dropped:
                self._cancel(number)
        self._handle(*map(Dropped, dropped), *told, *self._new_offers())

    def _tails_changed(self) -> None:
        if events := self._new_offers():
            self._handle(*events)

    def _new_offers(self) -> list[Event]:
        before, self._offers = self._offers, tuple(t.offer(self) for t in self._tails.values())
        return [] if self._offers == before else [TailsChanged(self._offers)]

    def _handle(self, *events: Event) -> None:
        for command in self._controller.handle(*events):
            match command:
                case Send():
                    self._clock.later(self._one_way, self._receive, command.drafts)
                case Call():
                    tail, ticket = self._tails[command.tail], command.ticket(self)
                    self._calls[command.call] = tail, ticket
                    tail.submit(ticket, partial(self._drafted, command, ticket))
                case Cancel():
                    self._cancel(command.call)

    def _cancel(self, number: int) -> None:
        if running := self._calls.pop(number, None):
            running[0].release(running[1])

    def _drafted(self, call: Call, ticket: QueuedCall, seconds: float) -> None:
        del self._calls[call.call]
        streams, confides = self._engine.streams, self._profile.confidences
        replies = {
            ask.sequence: stream.answer.draft(
                ask, min(ask.count, ticket.steps), confides and not ask.brief
            )
            for ask in call.requests
            if (stream := streams.get(ask.sequence))
        }
        self._handle(Drafted(call.call, replies, seconds))
