"""A simulated target and tail around the real controller and draft table, in virtual time."""

import heapq
import itertools
import random
from collections import Counter

import numpy as np

from spectre.engine_patches.protocol import Sampling, Step
from spectre.engine_patches.target.draft_table import DraftTable, TrackedRequest
from spectre.engine_patches.target.drafts import pack
from spectre.gateway.speculation.controller import Controller
from spectre.gateway.speculation.drafts import DraftResult
from spectre.gateway.speculation.messages import (
    Call,
    CallFailed,
    Cancel,
    Drafted,
    DraftStats,
    Send,
    Settings,
    TailCapacity,
    TailsChanged,
)
from spectre.gateway.speculation.planner import Planner

VOCAB_SIZE, LINK_SECONDS, SLOTS = 100_000, 0.001, 256
NONSENSE = VOCAB_SIZE - 2  # in no answer


def planned(table):
    """The next step's drafts by slot, with no step in flight."""
    if (plan := table.plan()) is None:
        return {}
    rows = zip(plan.slots.tolist(), plan.rows[:, 2:].tolist(), plan.expected.tolist(), strict=True)
    return {slot: tuple(tokens[:count]) for slot, tokens, count in rows if count}


def commit(table, runs, step, now, drafts=None):
    """`runs` and `drafts` are tokens by slot."""
    width = max(map(len, runs.values()))
    tokens = np.array([[*run, *[0] * (width - len(run))] for run in runs.values()])
    counts = np.array([len(run) for run in runs.values()])
    verified = np.array([len((drafts or {}).get(slot, ())) for slot in runs])
    table.commit(np.array(list(runs)), tokens, counts, verified, step, now)


class Script:
    """An answer that repeats nothing, and a drafter that is right so often on average."""

    def __init__(self, length, acceptance, seed=0):
        self.prompt, self.answer = [NONSENSE - 1], list(range(1, length + 1))
        self._acceptance, self._seed = acceptance, seed

    def choices(self, at, lost):
        """The drafter's first two, each with its confidence. The same for the same position."""
        rand = random.Random(at * 7919 + self._seed)
        chance = rand.betavariate(1e-9 + self._acceptance, 1 - self._acceptance)
        draw = 1 if lost else rand.random()
        second = min(chance, 0.4 * (1 - chance))
        first = self.answer[at] if draw < chance else NONSENSE
        runner_up = self.answer[at] if chance <= draw < chance + second else NONSENSE - 2
        return (first, chance**2), (runner_up, second)  # too modest: it needs calibrating


class World:
    """`step(rows)` and `call(tokens)` give seconds. A call's further sequences add `crowd`."""

    confides = True  # the tail says how sure it is
    names_runners_up = True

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
        crowd=0.0,
        tails=("tail",),
        max_width=0,
        padded=None,
        **settings,
    ):
        self.planner = Planner(Settings(mode, **settings))
        self.planner.set_widths(widths)
        self.controller = Controller(self.planner, VOCAB_SIZE)
        self.table = DraftTable(SLOTS, max(widths))
        self.now, self.tally, self.modes, self.accepted = 0.0, Counter(), Counter(), 0
        self.spent = Counter()  # steps, rows, and seconds by what they went to
        self._step, self._call, self._acceptance, self._crowd = step, call, acceptance, crowd
        self._streams, self._widths, self._faults = streams, list(widths), faults
        self._events, self._order, self._tail_free = [], itertools.count(), 0.0
        self._random, self._scripts, self._opened = random.Random(0), {}, itertools.count(1)
        self._max_width = max_width
        self._padded = len(self._widths) < self._widths[-1] if padded is None else padded
        self.table.link_changed("gateway", 0)
        self.controller.handle(TailsChanged(tuple(map(TailCapacity, tails))))

    def rate(self, length=1500):
        """Runs one answer on each stream, and returns the tokens a second of one."""
        seeds = [next(self._order) for _ in range(self._streams)]
        tokens, seconds = self.run([Script(length, self._acceptance, seed) for seed in seeds])
        return tokens / seconds

    def run(self, scripts):
        """All at once. Returns the tokens after each answer's first, and the time after it."""
        seconds_in_all, running = 0.0, {}
        for slot, script in enumerate(scripts):
            next(self._order)
            running[slot] = self._scripts[next(self._opened)] = script
            sampling = Sampling(0, len(script.answer))
            self.table.open(slot, TrackedRequest("gateway.1", script.prompt, [], sampling))
        self._flush()
        self._advance(self.now + 1.0)
        self._commit(running, {}, None)
        while running := {slot: running[slot] for slot in self.table.requests}:
            started = self.now
            while (patience := self.table.wait_timeout(self.now)) > 0:
                self._advance(min([self.now + patience + 1e-9, *(e[0] for e in self._events[:1])]))
            waited = self.now - started
            drafts = planned(self.table)
            if self._max_width:
                drafts = {slot: draft[: self._max_width - 1] for slot, draft in drafts.items()}
            width = next(w for w in self._widths if w > max(map(len, drafts.values()), default=0))
            rows = len(running) + sum(map(len, drafts.values()))
            if self._padded:
                rows = len(running) * width
            seconds = self._step(rows) * self._random.uniform(0.95, 1.05)
            self._advance(self.now + seconds)
            self._commit(
                running, drafts, Step(seconds, len(running), width, rows, waited, self._max_width)
            )
            self.modes[self.planner.plan.mode] += 1
            self.spent.update(steps=len(running), rounds=1, rows=rows, step=seconds, wait=waited)
            seconds_in_all += len(running) * (self.now - started)
        self._advance(self.now + 60)
        return sum(len(script.answer) - 1 for script in scripts), seconds_in_all

    def _commit(self, running, drafts, step):
        runs = {}
        for slot, script in running.items():
            at, draft = len(self.table.requests[slot].output), drafts.get(slot, ())
            run = runs[slot] = [script.answer[at]]
            while len(run) <= len(draft) and draft[len(run) - 1] == run[-1]:
                run.append(script.answer[at + len(run)])
            self.accepted += len(run) - 1
        commit(self.table, runs, step, self.now, drafts)
        for slot, script in running.items():
            if len(self.table.requests[slot].output) >= len(script.answer):
                self.table.close(slot, "length")
        self._flush()

    def _flush(self):
        self._at(self.now + LINK_SECONDS, self._tell, *self.table.outbox.pop("gateway", ()))

    def _offer(self, drafts):
        self.table.offer("gateway", pack({draft.sequence: draft for draft in drafts}.values()))

    def _tell(self, *events):
        for command in self.controller.handle(*events):
            match command:
                case Send():
                    self._at(self.now + LINK_SECONDS, self._offer, command.drafts)
                case Call():
                    self._draft(command)
                case Cancel():
                    self._tail_free = self.now
                case DraftStats():
                    self.tally.update(accepted=command.accepted, late=command.late)
                    self.tally[command.source] += command.accepted

    def _draft(self, call):
        longest = max(ask.count for ask in call.requests)
        seconds = self._call(longest) * (1 + self._crowd * (len(call.requests) - 1))
        self._tail_free = max(self._tail_free, self.now) + seconds
        self.spent.update(tail=seconds, calls=1)
        replies = {ask.sequence: self._reply(ask) for ask in call.requests}
        reply = Drafted(call.call, replies, self._tail_free - self.now)
        rand = self._random
        if rand.random() >= self._faults:
            return self._at(self._tail_free, self._tell, reply)
        junk = [NONSENSE, NONSENSE - 3, -1, VOCAB_SIZE]
        garbage = {
            n: DraftResult(
                (NONSENSE, *rand.choices(junk, [9, 9, 1, 1], k=300)), (2.0,), ((-1, 0.5),)
            )
            for n in replies
        }
        garbage = Drafted(call.call, garbage, 0.0)
        for event in rand.choice([[CallFailed(call.call)], [reply, reply], [garbage, reply]]):
            self._at(self._tail_free + rand.expovariate(5), self._tell, event)

    def _reply(self, ask):
        """A drafter is lost after a mistake."""
        script, start = self._scripts[ask.sequence], len(ask.continuation)
        lost = list(ask.continuation[-40:]) != script.answer[max(0, start - 40) : start]
        firsts, seconds = [], []
        for at in range(start, start + ask.count):
            first, second = script.choices(at, lost)
            lost |= first[0] != script.answer[at]
            firsts.append(first)
            seconds.append(second)
        tokens, confidences = zip(*firsts, strict=True)
        if not self.confides:
            return DraftResult(tokens)
        return DraftResult(tokens, confidences, tuple(seconds) if self.names_runners_up else ())

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def _advance(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until
