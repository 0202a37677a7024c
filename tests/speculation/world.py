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

VOCAB_SIZE, LINK_SECONDS = 1000, 0.001


class Req:
    """As much of SGLang's request as the desk reads."""

    custom_logit_processor = grammar = cache_salt = extra_key = None
    is_retracted, eos_token_ids = False, frozenset()
    kv = SimpleNamespace(holds_kv=True)
    tokenizer = SimpleNamespace(eos_token_id=VOCAB_SIZE - 1, additional_stop_token_ids=None)
    finished_reason = SimpleNamespace(to_json=lambda: {"type": "length"})

    def __init__(self, rid, length, tag="gateway.1"):
        self.rid, self.output_ids = rid, []
        self.origin_input_ids = self.origin_input_ids_unpadded = [1, 2]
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


class World:
    """`step(rows)` and `call(tokens)` give seconds. The true token at position n is n % 997."""

    confides = True  # the tail says how sure it is

    def __init__(self, mode, *, step, call, acceptance, streams=1, widths=range(1, 9), faults=0.0):
        self.planner = Planner(Settings(mode, lookup=False))
        self.planner.set_widths(widths)
        self.core, self.desk = Core(self.planner, VOCAB_SIZE), Desk(0, max(widths))
        self.now, self.tally, self.modes, self.accepted = 0.0, Counter(), Counter(), 0
        self._step, self._call, self._acceptance = step, call, acceptance
        self._streams, self._widths, self._faults = streams, list(widths), faults
        self._events, self._order, self._tail_free = [], itertools.count(), 0.0
        self._random = random.Random(0)
        self.desk.link_changed("gateway", 0)
        self.core.handle(TailsChanged((Offer("tail"),)))

    def rate(self, length=1500):
        """Runs one answer on each stream, and returns the tokens a second of one."""
        seconds_in_all = 0.0
        running = [Req(str(next(self._order)), length) for _ in range(self._streams)]
        for req in running:
            self.desk.open(req)
        self._flush()
        self._advance(self.now + 1.0)
        self._commit(running, {}, None)
        while running := [req for req in running if not req.finished()]:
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
            seconds_in_all += len(running) * (self.now - started)
        self._advance(self.now + 60)
        return length * self._streams / seconds_in_all

    def _commit(self, running, drafts, step):
        runs = []
        for req in running:
            output, draft = sequence_of(req).output, drafts.get(req.rid, ())
            run = [len(output) % 997]
            while len(run) <= len(draft) and draft[len(run) - 1] == run[-1]:
                run.append((len(output) + len(run)) % 997)
            output.extend(run)
            assert len(output) <= req.sampling_params.max_new_tokens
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

    def _draft(self, call):
        seconds = self._call(max(ask.count for ask in call.asks))
        self._tail_free = max(self._tail_free, self.now) + seconds
        guesses = {ask.sequence: list(zip(*self._guesses(ask), strict=True)) for ask in call.asks}
        replies = {n: Reply(*guess[: 1 + self.confides]) for n, guess in guesses.items()}
        reply = Drafted(call.call, replies, self._tail_free - self.now)
        rand = self._random
        if rand.random() >= self._faults:
            return self._at(self._tail_free, self._tell, reply)
        garbage = {
            n: tuple(rand.choices([3, 5, -1, VOCAB_SIZE], [9, 9, 1, 1], k=300)) for n in replies
        }
        garbage = Drafted(call.call, {n: Reply((7, *rest)) for n, rest in garbage.items()}, 0.0)
        for event in rand.choice([[CallFailed(call.call)], [reply, reply], [garbage, reply]]):
            self._at(self._tail_free + rand.expovariate(5), self._tell, event)

    def _guesses(self, ask):
        """The same for the same position, as a greedy drafter's are, and lost after a mistake."""
        start = len(ask.continuation)
        lost = any(t != at % 997 for at, t in enumerate(ask.continuation[-20:], max(0, start - 20)))
        for at in range(start, start + ask.count):
            rand = random.Random(at * 7919 + ask.sequence)
            chance = rand.betavariate(1e-9 + self._acceptance, 1 - self._acceptance)
            lost |= rand.random() >= chance
            yield 998 if lost else at % 997, chance**2  # too modest: it needs calibrating

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def _advance(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until
