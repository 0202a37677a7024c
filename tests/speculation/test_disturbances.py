"""After any disturbance, the controller is back near its best rate within 100 steps."""

import functools
import random
from dataclasses import replace

import pytest

from benchmarks.pace.loads import ACCEPTANCE, LOADS, WIDTHS
from spectre.gateway.simulation.clock import Clock
from spectre.gateway.speculation.drafts import DraftResult
from spectre.gateway.speculation.messages import CallFailed, Drafted
from tests.speculation.world import NONSENSE, World

RECOVERY_STEPS = 100
BEGINS = 4.0  # seconds
PACES = {"1": LOADS["1"], "8": replace(LOADS["32"], streams=8), "32": LOADS["32"]}
PACES["128"] = LOADS["128"]
ARRIVALS = {
    "together": lambda rand, share: 0.0,
    "evenly": lambda rand, share: 2 * share,
    "at random": lambda rand, share: rand.expovariate(2),
    "in two waves": lambda rand, share: 1.0 * (share >= 0.5),
}
SLOW_TAILS = {"tail a little slow": 1.8, "tail slow": 5, "tail very slow": 20}
DISTURBANCES = [
    *SLOW_TAILS,
    "tail silent",
    "tail failing",
    "tail rejecting",
    "tail wrong",
    "long prefills",
    "target slow",
    "gateway stalled",
    "gateway slow",
    "burst of requests",
    "no requests",
]


class Disturbed(World):
    """Keeps its streams busy, and has one disturbance from BEGINS on."""

    def __init__(self, load, serial, arrivals, disturbance, seconds, seed, branches=False):
        self.load, self.ends, self._disturbance = load, BEGINS + seconds, disturbance
        self._held, self._asked, self._running, self._idle = [], set(), set(), 0
        self._read_at = 0.0
        self.clock = Clock()  # a tail asks for its times when it is made
        super().__init__(
            "auto",
            step=lambda rows: load.step(rows) * self.factor({"target slow": 3}),
            call=lambda tokens: load.call(tokens) * self.factor(SLOW_TAILS),
            acceptance=ACCEPTANCE,
            widths=WIDTHS,
            seed=seed,
            serial=serial,
            branch_token=load.row_ms / 1000 if branches else None,
            target_prefill=lambda prompts: 0.001 * prompts * self.factor({"long prefills": 100}),
            tail_prefill=lambda prompts: 0.001 * prompts * self.factor({"long prefills": 150}),
        )
        for number in range(load.streams):
            self.clock.later(ARRIVALS[arrivals](self.random, number / load.streams), self.ask)
        if disturbance == "burst of requests":
            for _ in range(min(3 * load.streams, 100)):
                self.clock.later(BEGINS + self.random.random() * seconds / 2, self.ask_once)
        self.clock.later(self.ends, self.resume)

    def factor(self, factors):
        during = BEGINS <= self.clock.now < self.ends
        return factors.get(self._disturbance, 1) if during else 1

    def has(self, disturbance):
        return self.factor({disturbance: 2}) == 2

    def ask(self):
        self._asked.add(script := self.script(self.random.randint(100, 700)))
        self.target.submit(script)

    def ask_once(self):
        self.target.submit(self.script(20))

    def stepped(self, step):
        super().stepped(step)
        for script in self._running & self._asked - set(self.target.engine.running.values()):
            self._asked.remove(script)
            self._idle += 1
        self._running = set(self.target.engine.running.values())
        if not self.has("no requests"):
            self.ask_again()

    def ask_again(self):
        for _ in range(self._idle):
            self.ask()
        self._idle = 0

    def resume(self):
        self.ask_again()
        if self._held:
            self.receive([])

    def receive(self, messages):
        self._held += messages
        if not self.has("gateway stalled"):
            messages, self._held = self._held, []
            self._read_at = max(self._read_at, self.clock.now + 0.03 * self.has("gateway slow"))
            self.clock.later(self._read_at - self.clock.now, super().receive, messages)

    def start(self, call):
        if self.has("tail failing") or self.has("tail rejecting"):
            self.clock.later(0.002, self.handle, CallFailed(call.call, self.has("tail rejecting")))
        elif self.has("tail wrong"):
            wrong = {each.sequence: DraftResult((NONSENSE,) * each.count) for each in call.requests}
            seconds = self.load.call(call.longest)
            self.clock.later(seconds, self.handle, Drafted(call.call, wrong, seconds))
        elif self.has("tail silent"):  # a call times out after 2.5 s
            self.clock.later(2.5, self.handle, CallFailed(call.call))
        else:
            super().start(call)

    def speed_up_after_recovery(self):
        self.clock.run(until=lambda: self.clock.now >= self.ends)
        self.take_steps(RECOVERY_STEPS)
        self.spent.clear()
        self.take_steps(max(40, 1600 // self.load.streams))  # so that luck is about 2%
        plain = self.load.step(self.load.streams)
        return self.spent["tokens"] * plain / self.spent["sequence_seconds"]

    def take_steps(self, count):
        last = self.spent["rounds"] + count
        self.clock.run(until=lambda: self.spent["rounds"] >= last)


@functools.cache
def best_speed_up(pace, serial, branches=False):
    runs = (Disturbed(PACES[pace], serial, each, None, 0, 0, branches) for each in ARRIVALS)
    return max(world.speed_up_after_recovery() for world in runs)


def recovered_share(pace, serial, disturbance, seed, branches=False):
    rand = random.Random(f"{pace} {serial} {disturbance} {seed}")
    arrivals, seconds = rand.choice(list(ARRIVALS)), rand.choice([0.3, 3, 20])
    world = Disturbed(PACES[pace], serial, arrivals, disturbance, seconds, seed, branches)
    return world.speed_up_after_recovery() / best_speed_up(pace, serial, branches)


kinds_of_tail = pytest.mark.parametrize("serial", [False, True], ids=["shared passes", "serial"])


@kinds_of_tail
@pytest.mark.parametrize("pace", PACES)
def test_undisturbed_it_is_near_the_papers_better_mode(pace, serial):
    assert best_speed_up(pace, serial) > 0.9 * PACES[pace].ideal()  # with a 2 ms link


@pytest.mark.parametrize("pace", ["1", "8", "32"])
def test_branches_take_it_further(pace):
    assert best_speed_up(pace, False, branches=True) > 1.04 * best_speed_up(pace, False)


@pytest.mark.parametrize("disturbance", ["tail very slow", "tail wrong", "target slow"])
def test_it_recovers_with_branches(disturbance):
    assert recovered_share("8", True, disturbance, seed=0, branches=True) > 0.9


@kinds_of_tail
@pytest.mark.parametrize("pace", ["1", "32"])
@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_it_recovers(disturbance, pace, serial):
    assert recovered_share(pace, serial, disturbance, seed=0) > 0.9


@pytest.mark.parametrize(
    ("pace", "disturbance", "seed"),
    [
        ("1", "gateway slow", 2),
        ("128", "gateway slow", 2),
        ("8", "target slow", 1),
        ("128", "tail wrong", 1),
    ],
)
def test_it_corrects_times_that_its_present_plan_does_not_measure(pace, disturbance, seed):
    assert recovered_share(pace, True, disturbance, seed) > 0.92
