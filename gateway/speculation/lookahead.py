"""What to ask a tail for: while the target waits, while it steps, and for new prompts."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from math import prod

import numpy as np
from msgspec import Struct

from spectre.gateway.speculation import gains, outcomes
from spectre.gateway.speculation.batch import Batch
from spectre.gateway.speculation.calibration import ONE
from spectre.gateway.speculation.drafts import DraftRequest, Fork
from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.policy import Plan, profits
from spectre.gateway.speculation.proposal import EMPTY, Proposal
from spectre.gateway.speculation.sequence import Phase, SequenceState

PROBE_TOKENS = 4  # enough to tell a call's time, and how often the tail is right
PROBED = 8  # prompts kept prefilled while drafting is off: a probe then outweighs the last
LEAST_PROB = 0.05  # of an outcome that is drafted for: below it, a call gains under 2%
LEAST_PIECE = 2  # tokens of an awaited call: one is slower even with little overhead
FIT = 0.9  # of a step's time, which further calls may fill; the rest is for their jitter


class Want(Struct, frozen=True, gc=False):
    sequence: SequenceState
    prefix: Proposal  # the draft that the tail goes on from
    count: int
    prob: float = 1.0  # that the target commits the prefix
    leaves_at: int | None = None  # the place in the sequence's draft where the prefix differs
    branch_places: Sequence[int] = ()  # in the prefix, or just after it

    def request(self, brief: bool) -> DraftRequest:
        sequence, prefix, settled = self.sequence, self.prefix.tokens, len(self.sequence.output)
        position, sampling = settled + len(prefix), sequence.sampling
        forks = self._forks() if self.branch_places else ()
        number, count = sequence.number, self.count
        return DraftRequest(
            number, sequence.output, settled, prefix, count, brief, sampling, position, forks
        )

    def _forks(self) -> tuple[Fork, ...]:
        tokens = (*self.prefix.alternatives, None)
        return tuple([(len(tokens) - 1 - at, tokens[at]) for at in self.branch_places])


def while_waiting(
    batch: Batch, sequences: Collection[SequenceState], planner: Planner
) -> list[Want]:
    """The drafts that the target should stand still for."""
    if not any(s.waiting and (planner.batch == 1 or not s.draft.tokens) for s in sequences):
        return []
    # One that begins to wait after its round's call has left goes without, and joins the next.
    ready = _draftable(sequences if batch.due else [s for s in sequences if s.call], planner)
    if planner.adaptive and planner.prices is not None and planner.batch == 1:
        return [want for s in ready if s.waiting and (want := _next_piece(s, batch, planner))]
    # Once the target waits for one, every draft that is short is topped up.
    wants = _continuations(ready, planner.plan.length)
    if any(want.sequence.waiting and not want.prefix.tokens for want in wants):
        return wants
    return []


def while_stepping(batch: Batch, planner: Planner) -> list[Want]:
    """Drafts for after the running step."""
    if batch.capacity is None:
        return []
    wants = _ahead(batch, batch.capacity, planner) if planner.plan.length else []
    if planner.probing and not batch.called:
        # A probe takes all that are prefilled and not drafted for, to time a call of the real size.
        unused = [s for s in batch.sequences.values() if s.skipped or not planner.plan.length]
        wants += _probes(_prefilled(unused))
    return wants


def _ahead(batch: Batch, capacity: TailCapacity, planner: Planner) -> list[Want]:
    plan, sequences = planner.plan, batch.sequences.values()
    waits = planner.wait_timeout(batch) > 0
    has_drafts = any(s.draft.tokens or s.verifying for s in sequences)
    if waits and has_drafts and not plan.ahead:
        return []
    ready = _draftable(sequences, planner)
    # A long shot needs a tail with time to spare, and a target that can take it up.
    idle = not (capacity.shared or capacity.busy)
    usable = waits or planner.prices is not None
    spare = bool(ready and planner.adaptive and planner.step_time and idle and usable)
    branches = min(round(plan.branches * len(ready)), batch.room_for_branches)
    if not batch.called and (branches or not (spare and waits and has_drafts)):
        wants = _past_the_step(ready, plan)
        if wants:
            return _with_branches(wants, branches, capacity.tail, planner) if branches else wants
    fitting = _fitting_tokens(batch, capacity.tail, ready, planner) if spare else 0
    if fitting < min(2, plan.length):
        return []
    return _likeliest_outcomes(ready, fitting, waits or planner.holds_branches, planner)


def for_new_prompts(batch: Batch, planner: Planner) -> list[Want]:
    """A prefill's call also brings the first draft."""
    idle = [
        sequence
        for sequence in batch.unprefilled.values()
        if sequence.call is None and sequence.no_draft_at != len(sequence.output)
    ]
    wants = []
    if planner.plan.length:
        wants = _past_the_step([s for s in idle if not s.skipped], planner.plan)
        idle = [sequence for sequence in idle if sequence.skipped]
    begun = [sequence for sequence in idle if sequence.phase is Phase.PREFILLING]
    if planner.probing and idle and not begun:
        held = Counter(_group(s) for s in batch.sequences.values() if s.phase is not Phase.NEW)
        for sequence in idle:
            if held[_group(sequence)] < PROBED:
                held[_group(sequence)] += 1
                begun.append(sequence)
    return wants + _probes(begun)


def _group(sequence: SequenceState) -> object:
    """Equal for the sequences whose probes teach the same estimates."""
    return sequence.local_acceptance and sequence.agreement


def _probes(sequences: Iterable[SequenceState]) -> list[Want]:
    return [Want(s, EMPTY, count) for s in sequences if (count := s.room(PROBE_TOKENS)) > 0]


def _prefilled(sequences: Iterable[SequenceState]) -> list[SequenceState]:
    drafting = Phase.DRAFTING
    return [s for s in sequences if s.phase is drafting and s.no_draft_at != len(s.output)]


def _draftable(sequences: Iterable[SequenceState], planner: Planner) -> list[SequenceState]:
    ready = _prefilled(sequences)
    return [s for s in ready if not s.skipped] if planner.local.length else ready


def _continuations(sequences: Iterable[SequenceState], length: int) -> list[Want]:
    """For each draft that is short of `length`."""
    counts = ((s, s.room(length) - len(s.draft.tokens)) for s in sequences)
    return [Want(sequence, sequence.draft, count) for sequence, count in counts if count > 0]


def _past_the_step(sequences: Iterable[SequenceState], plan: Plan) -> list[Want]:
    """The tokens that the running step will commit beyond its draft, and the next draft."""
    wants, most = [], plan.length + plan.lead
    for sequence in sequences:
        end = plan.length + len(sequence.verifying) + 1
        count = sequence.room(end if end > most else most) - len(sequence.draft.tokens)
        if count > 0:
            wants.append(Want(sequence, sequence.draft, count if count < most else most))
    return wants


def _with_branches(wants: list[Want], count: int, tail: str, planner: Planner) -> list[Want]:
    record, most = planner.tail(tail), planner.plan.length + 1  # a branch gets one token fewer
    p_second = record.second_choice * (1 - record.usual_acceptance)
    places = outcomes.likeliest_rollbacks([want.sequence for want in wants], count, p_second)
    for row, (want, branches) in enumerate(zip(wants, places, strict=True)):
        drafted = len(want.prefix.tokens)
        if branches and (length := want.sequence.room(drafted + most) - drafted) > 1:
            wants[row] = Want(want.sequence, want.prefix, length, branch_places=branches)
    return wants


def _next_piece(sequence: SequenceState, batch: Batch, planner: Planner) -> Want | None:
    """A lone sequence waits call by call, while more tokens should bring more than the time."""
    prices, draft = planner.prices, sequence.draft
    assert prices is not None and sequence.tail
    drafted = len(draft.tokens)
    room = sequence.room(len(prices)) - drafted
    if room <= 0:
        return None
    record, offered = planner.tail(sequence.tail), sequence.proposal
    offered_gains = gains.of_drafts(planner.local, [sequence], np.arange(len(prices)))[0]
    more = gains.with_more(planner.local, sequence, record.acceptance_for(sequence), len(prices))
    now, longer = profits(np.stack((offered_gains, more)), prices).tolist()
    net = [
        longer[drafted + count] - planner.plan.rate * record.time.predict(1, count)
        for count in range(1, room + 1)
    ]
    if max(net) <= max(now) and (offered.tokens or batch.call_seconds):
        return None
    # A shorter call lets the drafter's confidence say whether to go on, but repeats the overhead.
    piece = max(LEAST_PIECE, round(2 * record.time.overhead(1)))
    return Want(sequence, draft, min(1 + net.index(max(net)), piece))


def _fitting_tokens(
    batch: Batch, tail: str, sequences: Collection[SequenceState], planner: Planner
) -> int:
    """The length of the longest useful call that would end within the running step."""
    time, size = planner.tail(tail).time, len(sequences)
    width = 1 + max([planner.local.length, *[len(each.verifying) for each in sequences]])
    left = (
        FIT * planner.step(planner.batch * width) - batch.call_seconds - planner.slack(tail, size)
    )
    counts = range(planner.plan.length + planner.plan.lead, 0, -1)
    return next((count for count in counts if time.predict(size, count) <= left), 0)


def _likeliest_outcomes(
    sequences: Sequence[SequenceState], most: int, branches: bool, planner: Planner
) -> list[Want]:
    """For each sequence, the likeliest end of the running step whose draft is missing or short.

    `branches`: whether the target can use one, because it holds it or waits for it.
    """
    # Tokens past the plan's length are of use only where a likely draft gets a longer step.
    length = planner.plan.length if planner.prices is None else planner.longest
    wants = []
    for sequence in sequences:
        end = sequence.room(max(len(sequence.verifying) + 1, planner.plan.lead) + length)
        rollbacks, p_accept = outcomes.probabilities(sequence)
        probs: dict[int | None, float] = dict(enumerate(rollbacks)) if branches else {}
        for at, branch in sequence.branches.items():
            if at < len(sequence.draft.tokens):
                reached = prod(sequence.accept_probs(branch.kinds)) / ONE ** len(branch.kinds)
                probs[at] = reached if len(branch.tokens) < min(end, at + 1 + length) else 0
        probs[None] = p_accept if len(sequence.draft.tokens) < end else 0
        place = max(probs, key=probs.__getitem__)
        if probs[place] < LEAST_PROB:
            continue
        prefix = sequence.draft
        if place is not None:
            begun = sequence.branches.get(place)
            prefix = begun or planner.proposer.branch(sequence, prefix, place)
        if (count := min(most, end - len(prefix.tokens))) > 0:
            wants.append(Want(sequence, prefix, count, probs[place], place))
    return wants
