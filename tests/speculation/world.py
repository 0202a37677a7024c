"""The simulator with scripted answers, one target, and tails that may be faulty."""

import itertools
import random
from collections import Counter

from spectre.gateway.simulation.clock import Clock
from spectre.gateway.simulation.costs import Costs
from spectre.gateway.simulation.gateway import Gateway
from spectre.gateway.simulation.tail import Tail
from spectre.gateway.simulation.target import Target
from spectre.gateway.speculation.drafts import DraftResult
from spectre.gateway.speculation.lending.scheduler import LendingLimits
from spectre.gateway.speculation.messages import CallFailed, Drafted, Settings

VOCAB_SIZE, SLOTS = 100_000, 256
NONSENSE = VOCAB_SIZE - 2  # in no answer


class Script:
    """An answer that repeats nothing, and a drafter that is right so often on average."""

    names_runners_up = True

    def __init__(self, length, acceptance, seed=0, local=0.0):
        """`local`: the acceptance of the target's own drafter, which finds the same tokens easy."""
        self.prompt, self.tokens = [NONSENSE - 1], list(range(1, length + 1))
        rand = random.Random(seed)
        self._chances = [rand.betavariate(1e-9 + acceptance, 1 - acceptance) for _ in self.tokens]
        self._draws = [rand.random() for _ in self.tokens]
        hardness = [draw - chance for draw, chance in zip(self._draws, self._chances, strict=True)]
        hardness = [each + rand.gauss(0, 0.2) for each in hardness]
        hardest = sorted(hardness)[int(local * length)]
        self.local_hits = [each < hardest for each in hardness]

    def choices(self, at, lost):
        """The drafter's first two, each with its confidence."""
        chance, draw = self._chances[at], 1 if lost else self._draws[at]
        second = min(chance, 0.4 * (1 - chance))
        first = self.tokens[at] if draw < chance else NONSENSE
        runner_up = self.tokens[at] if chance <= draw < chance + second else NONSENSE - 2
        return (first, chance**2), (runner_up, second)  # too modest: it needs calibrating

    def draft(self, request):
        """A drafter is lost after a mistake."""
        start = request.length
        lost = list(request.draft) != self.tokens[request.settled : start]
        firsts, seconds = [], []
        for at in range(start, start + request.count):
            first, second = self.choices(at, lost)
            lost |= first[0] != self.tokens[at]
            firsts.append(first)
            seconds.append(second)
        tokens, confidences = zip(*firsts, strict=True)
        if request.brief:
            return DraftResult(tokens)
        return DraftResult(tokens, confidences, tuple(seconds) if self.names_runners_up else ())


class World(Gateway):
    """`step(rows)` and `call(tokens)` give seconds. A call's further sequences add `per_sequence`.

    `faults` is the share of calls that fail, or are answered twice or with garbage.
    """

    def __init__(
        self,
        mode,
        *,
        step,
        call,
        acceptance=None,
        streams=1,
        widths=range(1, 9),
        faults=0.0,
        per_sequence=0.0,
        tails=("tail",),
        max_width=0,
        length=None,
        lookup=True,
        native_load=0,
        seed=0,
        **costs,
    ):
        def call_seconds(sequences, tokens):
            return call(tokens) * (1 + per_sequence * (sequences - 1))

        widths = list(widths)
        defaults = {"padded": len(widths) < widths[-1], "round_trip": 0.002}
        costs = Costs(
            step, call_seconds, widths, **defaults | {"target_prefill": lambda _: 1} | costs
        )
        self.clock, self.random = Clock(), random.Random(seed)
        self.target = target = Target(self.clock, costs, SLOTS, self.random)
        limits = LendingLimits()
        tails = [Tail(name, self.clock, costs, limits, native_load, self.random) for name in tails]
        settings = Settings(mode, length, lookup)
        super().__init__(costs, settings, VOCAB_SIZE, tails, target.engine.scripts, target.send)
        target.link, target.after_step, target.max_width = self.receive, self.stepped, max_width
        self.spent, self.modes, self.calls = target.spent, Counter(), []
        self.watchers = []  # each is called with every step
        self._acceptance, self._streams, self._faults = acceptance, streams, faults
        self._seeds = itertools.count(1000 * seed)

    def script(self, length):
        return Script(length, self._acceptance, next(self._seeds))

    def rate(self, length=1500):
        """Runs one answer on each stream, and returns the tokens a second of one."""
        tokens, seconds = self.run([self.script(length) for _ in range(self._streams)])
        return tokens / seconds

    def run(self, scripts):
        """All at once. Returns the tokens after each answer's first, and the time after it."""
        before = self.spent["sequence_seconds"]
        for script in scripts:
            self.target.submit(script)
        self.clock.run(until=lambda: False)
        tokens = sum(len(script.tokens) - 1 for script in scripts)
        return tokens, self.spent["sequence_seconds"] - before

    def stepped(self, step):
        self.modes[self.planner.plan.mode] += 1
        for watcher in self.watchers:
            watcher(step)

    def start(self, call):
        self.calls.append(call)
        rand = self.random
        if rand.random() >= self._faults:
            return super().start(call)
        junk = [NONSENSE, NONSENSE - 3, -1, VOCAB_SIZE]
        garbage = {
            request.sequence: DraftResult(
                (NONSENSE, *rand.choices(junk, [9, 9, 1, 1], k=300)),
                rand.choice([(2.0,), (float("nan"), -1.0) * 150]),
                ((-1, 0.5),),
            )
            for request in call.requests
        }
        late = rand.choice([CallFailed(call.call), Drafted(call.call, garbage, 0.0)])
        if rand.random() < 0.5:
            super().start(call)
        self.clock.later(rand.expovariate(5), self.handle, late)

    def counted_every_accepted_token(self):
        accepted = self.spent["tokens"] - self.spent["sequences"]
        return self.accepted.total() == accepted > 0

    def is_empty(self):
        return not (self.controller.sequences or self.controller.calls.pending or self._calls)
