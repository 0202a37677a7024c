"""A simulated target and tail around the real core and the plugin's real desk, in virtual time."""

import heapq
import itertools
import random
from collections import Counter
from types import SimpleNamespace

from spectre.engine_patches.protocol import Step
from spectre.engine_patches.sglang_plugin.desk import Desk
from spectre.engine_patches.sglang_plugin.sequence import begin, sequence_of
from spectre.engine_patches.sglang_plugin.tagging import attach_note, current_tag
from spectre.gateway.speculation.core import Core
from spectre.gateway.speculation.messages import (
    Call,
    CallFailed,
    Cancel,
    Drafted,
    Offer,
    Reply,
    Send,
    Settings,
    TailsChanged,
    Tally,
)
from spectre.gateway.speculation.planner import Planner

VOCAB_SIZE, LINK_SECONDS = 100_000, 0.001
NONSENSE = VOCAB_SIZE - 2  # in no answer


class Req:
    """As much of SGLang's request as the desk reads."""

    custom_logit_processor = grammar = cache_salt = extra_key = None
    is_retracted, eos_token_ids = False, frozenset()
    kv = SimpleNamespace(holds_kv=True)
    tokenizer = SimpleNamespace(eos_token_id=VOCAB_SIZE - 1, additional_stop_token_ids=None)
    finished_reason = SimpleNamespace(to_json=lambda: {"type": "length"})

    def __init__(self, rid, length, tag="gateway.1", prompt=(NONSENSE - 1,)):
        self.rid, self.output_ids = rid, []
        self.origin_input_ids = self.origin_input_ids_unpadded = list(prompt)
        self.sampling_params = SimpleNamespace(
            **dict.fromkeys(("custom_params", "sampling_seed", "stop_token_ids")),
            max_new_tokens=length,
            ignore_eos=False,
            temperature=0,
            top_k=1,
        )
        current_tag.set(tag)
        attach_note(self)
        begin(self, entropy=0)

    def finished(self):
        return len(sequence_of(self).output) >= self.sampling_params.max_new_tokens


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
        **settings,
    ):
        self.planner = Planner(Settings(mode, **settings))
        self.planner.set_widths(widths)
        self.core, self.desk = Core(self.planner, VOCAB_SIZE), Desk(0, max(widths))
        self.now, self.tally, self.modes, self.accepted = 0.0, Counter(), Counter(), 0
        self.spent = Counter()  # steps, rows, and seconds by what they went to
        self._step, self._call, self._acceptance, self._crowd = step, call, acceptance, crowd
        self._streams, self._widths, self._faults = streams, list(widths), faults
        self._events, self._order, self._tail_free = [], itertools.count(), 0.0
        self._random, self._scripts, self._opened = random.Random(0), {}, itertools.count(1)
        self.desk.link_changed("gateway", 0)
        self.core.handle(TailsChanged(tuple(map(Offer, tails))))

    def rate(self, length=1500):
        """Runs one answer on each stream, and returns the tokens a second of one."""
        seeds = [next(self._order) for _ in range(self._streams)]
        tokens, seconds = self.run([Script(length, self._acceptance, seed) for seed in seeds])
        return tokens / seconds

    def run(self, scripts):
        """All at once. Returns the tokens after each answer's first, and the time after it."""
        seconds_in_all, running = 0.0, {}
        for script in scripts:
            req = Req(str(next(self._order)), len(script.answer), prompt=script.prompt)
            running[req] = self._scripts[next(self._opened)] = script
            self.desk.open(req)
        self._flush()
        self._advance(self.now + 1.0)
        self._commit(running, {}, None)
        while running := {req: each for req, each in running.items() if not req.finished()}:
            started = self.now
            while (patience := self.desk.patience(self.now)) > 0:
                self._advance(min([self.now + patience + 1e-9, *(e[0] for e in self._events[:1])]))
            waited = self.now - started
            drafts = {rid: tokens for rid, (_, tokens) in self.desk.plan()}
            width = next(w for w in self._widths if w > max(map(len, drafts.values()), default=0))
            rows = len(running) + sum(map(len, drafts.values()))
            if len(self._widths) < self._widths[-1]:
                rows = len(running) * width
            seconds = self._step(rows) * self._random.uniform(0.95, 1.05)
            self._advance(self.now + seconds)
            self._commit(running, drafts, Step(seconds, len(running), width, rows, waited))
            self.modes[self.planner.plan.mode] += 1
            self.spent.update(steps=len(running), rounds=1, rows=rows, step=seconds, wait=waited)
            seconds_in_all += len(running) * (self.now - started)
        self._advance(self.now + 60)
        return sum(len(script.answer) - 1 for script in scripts), seconds_in_all

    def _commit(self, running, drafts, step):
        runs = []
        for req, script in running.items():
            output, draft = sequence_of(req).output, drafts.get(req.rid, ())
            run = [script.answer[len(output)]]
            while len(run) <= len(draft) and draft[len(run) - 1] == run[-1]:
                run.append(script.answer[len(output) + len(run)])
            output.extend(run)
            self.accepted += len(run) - 1
            runs.append((sequence_of(req), run, len(draft)))
        self.desk.commit(runs, step, self.now)
        self.desk.sweep()
        self._flush()

    def _flush(self):
        self._at(self.now + LINK_SECONDS, self._tell, *self.desk.outbox.pop("gateway", ()))

    def _tell(self, *events):
        for command in self.core.handle(*events):
            match command:
                case Send():
                    self._at(self.now + LINK_SECONDS, self.desk.offer, "gateway", command.drafts)
                case Call():
                    self._draft(command)
                case Cancel():
                    self._tail_free = self.now
                case Tally():
                    self.tally.update(accepted=command.accepted, late=command.late)
                    self.tally[command.source] += command.accepted

    def _draft(self, call):
        longest = max(ask.count for ask in call.asks)
        seconds = self._call(longest) * (1 + self._crowd * (len(call.asks) - 1))
        self._tail_free = max(self._tail_free, self.now) + seconds
        self.spent.update(tail=seconds, calls=1)
        replies = {ask.sequence: self._reply(ask) for ask in call.asks}
        reply = Drafted(call.call, replies, self._tail_free - self.now)
        rand = self._random
        if rand.random() >= self._faults:
            return self._at(self._tail_free, self._tell, reply)
        junk = [NONSENSE, NONSENSE - 3, -1, VOCAB_SIZE]
        garbage = {
            n: Reply((NONSENSE, *rand.choices(junk, [9, 9, 1, 1], k=300)), (2.0,), ((-1, 0.5),))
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
            return Reply(tokens)
        return Reply(tokens, confidences, tuple(seconds) if self.names_runners_up else ())

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def _advance(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until
