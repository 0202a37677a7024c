"""The table of calls in flight, and what their results do to the sequences."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf

from spectre.gateway.speculation import rejections, scoring
from spectre.gateway.speculation.batch import Batch
from spectre.gateway.speculation.drafts import NO_DRAFT, DraftResult
from spectre.gateway.speculation.lookahead import Want
from spectre.gateway.speculation.messages import MAX_PREFILLS, Call, Cancel, Drafted, DraftStats
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.proposal import Proposal
from spectre.gateway.speculation.sequence import Phase, SequenceState

OVERDUE_STEPS = 2  # a call that outlasts these is given up, once nothing can come of it


@dataclass(slots=True)
class _Pending:
    call: Call
    batch: Batch
    wants: list[Want]  # one for each request
    open: int  # how many of their sequences still want the result
    timed: bool  # its time says what the next one will take
    steps: int = 0  # that have ended since it was made


class PendingCalls:
    def __init__(self, planner: Planner) -> None:
        self.pending: dict[int, _Pending] = {}  # by number
        self._planner = planner
        self._numbers = itertools.count(1)

    def in_flight(self, batch: Batch, prefill: bool) -> int:
        return sum(p.batch is batch and p.call.prefill == prefill for p in self.pending.values())

    def start(self, batch: Batch, wants: Iterable[Want], awaited: bool = False) -> Iterator[Call]:
        """One call, unless a rejection has split the sequences into groups."""
        groups = defaultdict[int, list[Want]](list)
        for want in wants:
            groups[want.sequence.group].append(want)
        for group in groups.values():
            prefill = group[0].sequence.phase is not Phase.DRAFTING
            if prefill and self.in_flight(batch, prefill) >= MAX_PREFILLS:
                return
            yield self._start(batch, group, prefill, awaited)

    def answered(self, drafted: Drafted) -> Iterator[DraftStats]:
        if (pending := self.pending.pop(drafted.call, None)) is None:
            return
        call, batch, late = pending.call, pending.batch, 0
        results = [drafted.results.get(each.sequence, NO_DRAFT) for each in call.requests]
        read = self._planner.proposer.read
        for want, request, result in zip(pending.wants, call.requests, results, strict=True):
            sequence = want.sequence
            if sequence.call != call.call:
                continue
            sequence.call = None
            sequence.group = sequence.backoff = 0
            if call.prefill or result.prefilling:
                self._set_phase(sequence, batch, result)
            if not result.prefilling:
                tokens = read(result, want.count)
                late += self._take(want, request.settled, tokens)
                if result.branches and tokens.tokens:
                    late += self._take_branches(want, request.settled, tokens, result.branches)
        self._account(pending, results, drafted.seconds)
        if late:
            yield DraftStats(call.tail, late=late)

    def failed(self, number: int, rejected: bool) -> list[SequenceState]:
        """Returns the sequences that have to leave the tail."""
        if (pending := self.pending.get(number)) is None:
            return []
        if rejected:  # its halves are tried at once
            pending.batch.called = False
        return rejections.failed(pending.call, self.end(number), rejected)

    def end(self, number: int) -> list[SequenceState]:
        """Frees a call's sequences for the next, and returns them."""
        if (pending := self.pending.pop(number, None)) is None:
            return []
        if not pending.call.prefill:
            pending.batch.due = True
        sequences = [want.sequence for want in pending.wants if want.sequence.call == number]
        for sequence in sequences:
            sequence.call = None
            pending.batch.changed[sequence.number] = sequence
        return sequences

    def step_ended(self) -> Iterator[Cancel]:
        for number, pending in list(self.pending.items()):
            call = pending.call
            pending.steps += 1
            if call.prefill or pending.steps <= OVERDUE_STEPS or _is_useful(pending):
                continue
            self.end(number)
            if pending.timed:  # it would have taken longer still
                seconds = max(pending.steps * self._planner.usual_step, call.seconds)
                record = self._planner.tail(call.tail)
                record.gave_up(len(call.requests), call.longest, seconds, call.branches)
            yield Cancel(number, late=True)

    def forget(self, sequence: SequenceState) -> Cancel | None:
        """For a sequence that has ended or moved. A call ends with its last sequence."""
        number, sequence.call = sequence.call, None
        if number is None:
            return None
        self.pending[number].open -= 1
        if self.pending[number].open:
            return None
        self.end(number)
        return Cancel(number)

    def _start(self, batch: Batch, wants: list[Want], prefill: bool, awaited: bool) -> Call:
        assert batch.capacity
        number, tail, planner = next(self._numbers), batch.capacity.tail, self._planner
        for want in wants:
            want.sequence.call = number
            want.sequence.waiting |= awaited
            if prefill:
                want.sequence.phase = Phase.PREFILLING
        brief = not planner.uses_confidences
        requests = tuple([want.request(brief) for want in wants])
        record, longest = planner.tail(tail), max([want.count for want in wants])
        # Each token is accepted about as often as the middle one.
        accepted = longest * record.usual_acceptance ** (longest / 2)
        worth = sum([want.prob for want in wants]) * accepted * planner.usual_step
        branches = sum([len(want.branch_places) for want in wants])
        seconds = record.time.predict(len(wants), longest, branches)
        call = Call(number, tail, requests, longest, prefill, seconds, worth, branches, awaited)
        timed = not (prefill or batch.capacity.busy)
        self.pending[number] = _Pending(call, batch, wants, len(wants), timed)
        if not prefill:
            batch.called = True
        return call

    def _set_phase(self, sequence: SequenceState, batch: Batch, result: DraftResult) -> None:
        batch.changed[sequence.number] = sequence
        if result.tokens and not result.prefilling:
            sequence.phase = Phase.DRAFTING
            del batch.unprefilled[sequence.number]
        else:
            sequence.phase = Phase.PREFILLING if result.prefilling else Phase.NEW
            batch.unprefilled[sequence.number] = sequence

    def _take(self, want: Want, position: int, drafted: Proposal) -> int:
        """Puts the tail's tokens after their prefix. Returns how many came after their step."""
        sequence, prefix, late = want.sequence, want.prefix, 0
        sequence.empty_result = not drafted.tokens
        if len(sequence.output) > position:
            committed = tuple(sequence.output[position:])
            if not prefix.agrees_with(committed):
                return 0
            passed = committed[len(prefix.tokens) :]
            late = min(len(passed), len(drafted.tokens))
            if late:
                scoring.judge(sequence, drafted, passed, position + len(prefix.tokens))
            prefix, drafted = prefix.after(committed), drafted.after(passed)
        if drafted.tokens:
            sequence.drafted_by = sequence.tail
            draft = self._planner.proposer.merge(sequence, prefix, drafted)
            since = len(sequence.output) - position
            if want.leaves_at is not None and want.leaves_at >= since:
                sequence.branches[want.leaves_at - since] = draft
            else:
                sequence.draft = draft
                if draft.match or sequence.doubtful.tokens:
                    self._planner.proposer.extend(sequence)
        elif sequence.empty_result:
            sequence.no_draft_at = len(sequence.output)
            if sequence.tail and not want.prefix.tokens:
                self._planner.tail(sequence.tail).acceptance.observe_many(0, 1)
        return late

    def _take_branches(
        self, want: Want, position: int, drafted: Proposal, results: Iterable[DraftResult]
    ) -> int:
        sequence, proposer, late = want.sequence, self._planner.proposer, 0
        whole = want.prefix + drafted
        for at, result in zip(want.branch_places, results, strict=False):
            if (tokens := proposer.read(result, want.count - 1)).tokens:
                prefix = proposer.branch(sequence, whole, at)
                branch = Want(sequence, prefix, want.count - 1, leaves_at=at)
                late += self._take(branch, position, tokens)
        return late

    def _account(self, pending: _Pending, results: list[DraftResult], seconds: float) -> None:
        call, batch = pending.call, pending.batch
        record = self._planner.tail(call.tail)
        drafted = next((result for result in results if result.tokens), None)
        if drafted and not call.requests[0].brief:
            record.has_confidences = bool(drafted.confidences)
        if call.prefill:
            if not (batch.called or batch.awaited_seconds):  # else they join the next step's call
                batch.due = True
            return
        batch.due = True
        batch.changed = batch.sequences.copy()
        batch.call_seconds += seconds
        if pending.steps:  # the target waited for an unknown part of it, so the link is not timed
            batch.awaited_seconds = inf
        elif call.awaited:
            batch.awaited_seconds += seconds
        branches = sum([len(result.branches) for result in results]) if call.branches else 0
        record.observe_branches(call.branches, branches)
        if pending.timed and drafted and not any(result.prefilling for result in results):
            record.answered(len(call.requests), call.longest, seconds, branches)


def _is_useful(pending: _Pending) -> bool:
    """Whether the call may still bring a token that the target has not committed."""
    for want, request in zip(pending.wants, pending.call.requests, strict=True):
        committed = want.sequence.output[request.settled :]
        ahead = len(committed) < len(want.prefix.tokens) + want.count
        if want.sequence.call == pending.call.call and ahead and want.prefix.agrees_with(committed):
            return True
    return False
