"""A target in virtual time. Like SGLang, it prefills what has arrived before its next step."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import cast

from spectre.engine_patches.protocol import Draft, Step
from spectre.gateway.simulation.clock import Clock
from spectre.gateway.simulation.costs import Costs
from spectre.gateway.simulation.engine import Engine, Script
from spectre.gateway.speculation.messages import Event

JITTER = 0.03  # of a step's time


class Target:
    def __init__(self, clock: Clock, costs: Costs, slots: int, rand: random.Random) -> None:
        self.engine = Engine(costs.widths, costs.padded, slots, costs.local_length)
        self.max_width = 0  # that it allows; 0: any
        self.link: Callable[[Sequence[Event]], None] = lambda _: None  # the gateway's end
        self.after_step: Callable[[Step], None] = lambda _: None
        # Sums over its steps: rounds, tokens, rows, sequences, and seconds by what they went to.
        # `plain_steps` are those that each sequence would have taken without us.
        self.spent = defaultdict[str, float](float)
        self._clock, self._costs, self._rand = clock, costs, rand
        self._arrived: list[tuple[Script, int]] = []
        self._busy = False
        self._free_since = 0.0
        self._wake_at = 0.0

    def submit(self, script: Script, position: int = 0) -> None:
        self._arrived.append((script, position))
        self._clock.later(0, self._schedule)

    def send(self, drafts: Sequence[Draft]) -> None:
        self._clock.later(self._costs.round_trip / 2, self._receive, drafts)

    def _receive(self, drafts: Sequence[Draft]) -> None:
        self.engine.offer(drafts)
        self._schedule()

    def _schedule(self) -> None:
        if self._busy:
            return
        if self._arrived:
            self._prefill()
        self._flush()
        if self._busy or not self.engine.running:
            return
        now = self._clock.now
        if (timeout := self.engine.table.wait_timeout(now)) <= 0:
            self._step()
        elif not now < self._wake_at <= now + timeout + 1e-6:
            self._wake_at = now + timeout
            self._clock.later(timeout + 1e-9, self._schedule)

    def _prefill(self) -> None:
        slots = [self.engine.open(*each) for each in self._arrived]
        self._arrived = []
        if seconds := self._costs.target_prefill(len(slots)):
            self._busy = True
            self._clock.later(seconds, self._prefilled, slots)
        else:
            self._join(slots)

    def _prefilled(self, slots: list[int]) -> None:
        self._busy = False
        self._free_since = self._clock.now
        self._join(slots)
        self._schedule()

    def _join(self, slots: list[int]) -> None:
        if not self.engine.running:
            self._free_since = self._clock.now
        self.engine.prefilled(slots, self._clock.now)

    def _step(self) -> None:
        width, rows = self.engine.begin(self.max_width)
        seconds = self._costs.step(rows) * self._rand.uniform(1 - JITTER, 1 + JITTER)
        waited = self._clock.now - self._free_since
        step = Step(seconds, len(self.engine.running), width, rows, waited, self.max_width)
        self._busy = True
        self._clock.later(seconds, self._stepped, step)

    def _stepped(self, step: Step) -> None:
        spent = self.spent
        spent["tokens"] += self.engine.end(step, self._clock.now)
        spent["plain_steps"] += self.engine.plain_steps
        spent["rounds"] += 1
        spent["rows"] += step.rows
        spent["sequences"] += step.batch
        spent["wait"] += step.waited
        spent["sequence_seconds"] += step.batch * (step.waited + step.seconds)
        self._busy = False
        self._free_since = self._clock.now
        self.after_step(step)
        self._schedule()

    def _flush(self) -> None:
        if messages := cast(list[Event], self.engine.messages()):
            self._clock.later(self._costs.round_trip / 2, self.link, messages)
