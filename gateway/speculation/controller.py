"""The rounds of speculation for one link: events in, commands out."""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterator

from spectre.engine_patches.protocol import Closed, Opened, Step, Verdict
from spectre.gateway.speculation import lookahead
from spectre.gateway.speculation.batch import Batch, Sequences
from spectre.gateway.speculation.calls import PendingCalls
from spectre.gateway.speculation.lookup import Lookup, as_text
from spectre.gateway.speculation.messages import (
    MAX_PREFILLS,
    MAX_SEQUENCES,
    CallFailed,
    Command,
    Drafted,
    DraftStats,
    Dropped,
    Event,
    Owned,
    Predicted,
    Send,
    Tails,
)
from spectre.gateway.speculation.placement import Placement
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.proposal import EMPTY
from spectre.gateway.speculation.reasons import Reason, why_no_drafts
from spectre.gateway.speculation.scoring import Scores
from spectre.gateway.speculation.sequence import SequenceState
from spectre.gateway.speculation.updates import draft_updates

AFFINITY_TOKENS = 64  # of a prompt's start, by which a conversation's turns are known
MAX_WITH_HISTORY = 256  # sequences; each keeps its tenant's history as it was at its start


class Controller:
    def __init__(self, planner: Planner, vocab_size: int) -> None:
        planner.proposer.vocab_size = vocab_size
        self.sequences: Sequences = {}
        self.calls = PendingCalls(planner)
        self._planner = planner
        self._placement = Placement(planner, self._left_tail)
        self._batches = self._placement.batches
        self._scores = Scores(planner.local)
        self._notices: list[Command] = []  # cancellations and counts, which follow from events
        self._owner: tuple[int, Hashable] | None = None
        self._advanced: Sequences = {}  # those with tokens that the lookup has not been shown
        self._stepped = 0  # sequences in the last verdict, until there is a plan for them
        self._starting = True  # no step has run since there were no sequences
        self._released = False  # the running step has waited for us

    def handle(self, *events: Event, behind: bool = False) -> Iterator[Command]:
        """Answers events that have arrived together. Call `learn` once the commands are under way.

        Each command comes as soon as it is decided, so that drafts do not wait for the next call.
        `behind`: newer events are waiting, so nothing is drafted or looked up for these.
        """
        for event in events:
            self._apply(event)
        if not behind:
            self._placement.update()
            self._plan()
        notices, self._notices = self._notices, []
        yield from notices
        for batch in () if behind else self._batches.values():
            yield from self._round(batch)

    def _round(self, batch: Batch) -> Iterator[Command]:
        """For one tail's sequences: hold the target for drafts, or let it go and draft ahead."""
        planner, calls = self._planner, self.calls
        may_call = batch.due and not calls.in_flight(batch, prefill=False)
        sequences = (batch.sequences if may_call else batch.changed).values()
        wait = planner.wait_timeout(batch)

        # Ordinary mode holds the target for those that were rolled back. The others are sent.
        awaited = lookahead.while_waiting(batch, sequences, planner) if wait else []
        held = {want.sequence for want in awaited}
        yield from self._send(batch, [each for each in sequences if each not in held], wait)

        # One call: for the drafts that the target waits for, or else for those after its step.
        if may_call:
            wants = awaited or lookahead.while_stepping(batch, planner)
            yield from calls.start(batch, wants, awaited=bool(awaited))
            batch.due = False
        if batch.unprefilled and calls.in_flight(batch, prefill=True) < MAX_PREFILLS:
            yield from calls.start(batch, lookahead.for_new_prompts(batch, planner))
        batch.changed = {}

    def learn(self) -> list[DraftStats]:
        """The part of a round that no draft waits for: judging drafts, and most searches."""
        stats = self._scores.settle()
        self._planner.proposer.search_in_turn()
        self._planner.learn()
        return stats

    def without_drafts(self) -> Counter[Reason]:
        capacities, planner = self._placement.capacities, self._planner
        reasons = (why_no_drafts(each, capacities, planner) for each in self.sequences.values())
        return Counter(reason for reason in reasons if reason)

    def _apply(self, event: Event) -> None:
        match event:
            case Verdict():
                self._commit(event)
            case Drafted():
                self._notices += self.calls.answered(event)
            case CallFailed():
                for sequence in self.calls.failed(event.call, event.rejected):
                    self._placement.move(sequence, None)
            case Dropped():
                self.calls.end(event.call)
            case Owned():
                self._owner = event.sequence, event.tenant
            case Opened():
                self._close(event.sequence)
                self._open(event)
            case Predicted():
                self._predict(event)
            case Closed():
                self._close(event.sequence)
            case Tails():
                self._placement.set_capacities(event.capacities)

    def _plan(self) -> None:
        self._planner.proposer.look_up(self._advanced.values())
        self._advanced = {}
        # A burst's first drafts leave before any step shows its size.
        if self._starting and len(self.sequences) > self._planner.batch:
            self._stepped = len(self.sequences)
        if self._stepped:
            self._planner.replan(self._batches, self._stepped)
            self._stepped = 0

    def _send(self, batch: Batch, sequences: list[SequenceState], wait: float) -> Iterator[Send]:
        if not sequences:
            return
        if batch.due and any(sequence.waiting for sequence in sequences):
            self._released = True
            batch.begin_step()
        if drafts := draft_updates(sequences, wait, self._planner):
            yield Send(tuple(drafts))

    def _commit(self, verdict: Verdict) -> None:
        committed: Sequences = {}
        step, local = verdict.step, self._planner.local
        for commit in verdict.commits:
            sequence = self.sequences.get(commit.sequence)
            if sequence and commit.position == len(sequence.output):
                if sequence.waiting and step:
                    self._planner.observe_missed_wait(sequence, step.waited)
                self._scores.add(sequence, commit)
                if local.length:
                    local.mark(sequence, commit, stepped=step is not None)
                sequence.commit(commit.tokens)
                committed[commit.sequence] = sequence
        self._advanced |= committed
        if step:
            self._planner.observe(step, verdict.commits)
            self._step_ended(step)
        elif not committed:
            return
        elif self._planner.adaptive and self._others_run(committed):
            # Their first tokens, between two steps: a call for them alone would hold up the rest.
            for number, sequence in committed.items():
                self._batches[sequence.tail].changed[number] = sequence
            return
        self._stepped = len(committed)
        self._planner.proposer.searches.refill(len(self.sequences), self._planner.usual_step)
        for batch in self._batches.values():
            batch.begin_round()

    def _others_run(self, these: Sequences) -> bool:
        return any(each.output and number not in these for number, each in self.sequences.items())

    def _step_ended(self, step: Step) -> None:
        planner = self._planner
        in_calls = max(batch.awaited_seconds for batch in self._batches.values())
        known = in_calls + planner.own_time.awaited
        if self._released and known < step.waited:  # the rest went to the link
            planner.link_time.observe(step.waited - known, planner.steps)
        planner.own_time.awaited = 0.0
        self._released = self._starting = False
        for batch in self._batches.values():
            batch.awaited_seconds = 0.0
        self._notices += self.calls.step_ended()

    def _open(self, opened: Opened) -> None:
        if len(self.sequences) >= MAX_SEQUENCES:
            return
        planner, sampled = self._planner, opened.sampling.temperature > 0
        sequence = SequenceState(
            opened.sequence,
            array("Q", opened.output),  # signed types take twice as long to extend
            planner.calibration(None, sampled),
            opened.sampling.max_tokens,
            sampled,
            sampling=opened.sampling if opened.sampling.shares_noise else None,
            prompt_tokens=len(opened.prompt),
            affinity=hash(tuple(opened.prompt[:AFFINITY_TOKENS])),
        )
        self._starting |= not self.sequences
        self.sequences[sequence.number] = self._advanced[sequence.number] = sequence
        if planner.local.length:
            planner.local.begin(sequence)
        self._placement.add(sequence)
        if planner.looks_up:
            if self._owner and self._owner[0] == opened.sequence:
                sequence.tenant = self._owner[1], opened.cache_salt
            few = len(self.sequences) <= MAX_WITH_HISTORY
            history = planner.history.of(sequence.tenant) if few else ""
            budget = planner.proposer.searches
            sequence.lookup = Lookup(opened.prompt, opened.output, history, budget)

    def _predict(self, predicted: Predicted) -> None:
        sequence = self.sequences.get(predicted.sequence)
        if sequence and sequence.lookup:
            sequence.lookup.predict(predicted.tokens)
            sequence.draft = EMPTY
            self._advanced[sequence.number] = sequence
            self._batches[sequence.tail].changed[sequence.number] = sequence

    def _close(self, number: int) -> None:
        if sequence := self.sequences.pop(number, None):
            self._advanced.pop(number, None)
            self._placement.remove(sequence)
            if sequence.tenant:
                self._planner.history.add(sequence.tenant, as_text(sequence.output))

    def _left_tail(self, sequence: SequenceState) -> None:
        if cancel := self.calls.forget(sequence):
            self._notices.append(cancel)
