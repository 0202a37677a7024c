"""Keeps one target's estimates, and turns them into a plan and prices for each round."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from math import inf
from statistics import fmean

import numpy as np

from spectre.engine_patches.protocol import MIN_WAIT_CAP, Commit, Step
from spectre.gateway.speculation import gains, policy
from spectre.gateway.speculation.agreement import Floats
from spectre.gateway.speculation.batch import Batch
from spectre.gateway.speculation.calibration import FIRST_ACCEPTANCE, Calibration
from spectre.gateway.speculation.estimates import RECENT, OwnTime, RoundTrip, StepTime, size_class
from spectre.gateway.speculation.history import History
from spectre.gateway.speculation.local_drafter import LocalDrafter
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.speculation.proposer import Proposer
from spectre.gateway.speculation.records import JITTER_SECONDS, PROBATION, TailRecord
from spectre.gateway.speculation.sequence import SequenceState
from spectre.gateway.speculation.widths import Widths

FIRST_LENGTH = 3  # until a step has been timed
UNTRIED = 1e9  # the rate of a tail of which too little is known, so that it gets tried
# A width that is never used is never measured, so other ones are tried once in so many steps.
# A trial loses about a tenth of its step, and a probe costs the tail a sixteenth of drafting.
TRY_EVERY = 24
PROBE_EVERY = 16  # steps between two calls while drafting is off, to see whether it should be
SPREADS = 4  # of a call's time, left free in a padded batch: one late call costs all of it a step
REPLAN_SECONDS = 0.25  # of steps: a plan takes 0.2 ms to make, and the estimates move slowly
SURPRISE = 0.1  # of a step's time: an estimate that is off by more ends the plan at once
FEW = 8  # sequences, whose own acceptance can differ from their tail's on average


class Planner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.proposer = Proposer()
        self.history = History()
        self.step_time = StepTime()
        self.tails: dict[str, TailRecord] = {}
        self.tails_configured = False
        self._no_tail = TailRecord("")  # it calibrates the lookup alone
        # What verifying 1, 2, ... tokens of one sequence costs, in tokens that the time is worth.
        # None where steps are padded, and all sequences have the same `limit`.
        self.prices: Floats | None = None
        self.batch = 1
        self.probing = False
        self._probed_at = -1  # the step
        self.link_time = RoundTrip()
        self.own_time = OwnTime()
        self._lookup_profit = 0.0  # tokens a round, from matches that begin at a verdict
        self.steps = 0
        self._plan_age = inf  # in seconds of steps
        self._planned_for: object = None  # the batch's size and limits
        self._drafted_rows = 0.0  # for each sequence, lately
        self._plain_steps = 0  # in a row, with no more rows than the local drafter fills
        self.local = LocalDrafter(0)
        self._may_wait = True  # whether the engine ever does
        self.holds_branches = False  # likewise
        self._plain_tokens = 1.0  # of a step without our drafts
        self._skips = False  # some sequence is left to the local drafter
        self.set_widths((FIRST_LENGTH + 1,))

    def set_target(
        self,
        widths: Sequence[int],
        local_length: int,
        may_wait: bool = True,
        holds_branches: bool = False,
    ) -> None:
        """For a new link, before its controller is made."""
        self._may_wait = may_wait
        self.holds_branches = holds_branches and not local_length
        if local_length != self.local.length:
            self.local = LocalDrafter(local_length)
        self.set_widths(widths)

    def set_widths(self, widths: Sequence[int]) -> None:
        mode = self.settings.mode
        self.widths = Widths(widths, self.settings.length)
        # The running step's draft, its own token, and the next draft.
        self.proposer.longest = 2 * self.longest + 1
        lengths = self.widths.filling(self.widths.lengths)
        self.limit = min(lengths, key=lambda length: abs(length - FIRST_LENGTH))
        wait = self._may_wait and mode != "parallel"
        self.plan = policy.Plan(self.limit, wait, ahead=mode == "auto" or not wait)
        self.prices = None
        self._plan_age = inf

    def configure(self, settings: Settings, tails: Collection[str]) -> None:
        self.tails = {name: record for name, record in self.tails.items() if name in tails}
        self.tails_configured = bool(tails)
        if settings != self.settings:
            self.settings = settings
            for record in self.tails.values():
                gains.choose_levels(self.local, record, None)
            self.set_widths(self.widths.offered)

    def tail(self, name: str) -> TailRecord:
        return self.tails.get(name) or self.tails.setdefault(name, TailRecord(name))

    def calibration(self, tail: str | None, sampled: bool) -> Calibration:
        return (self.tail(tail) if tail else self._no_tail).calibrations[sampled]

    def learn(self) -> None:
        for record in (self._no_tail, *self.tails.values()):
            record.learn(self.local)

    @property
    def round_trip(self) -> float:
        """Seconds from a verdict to our answer's arrival, without the tail's call."""
        return self.link_time.seconds + self.own_time.predict(self.batch)

    @property
    def adaptive(self) -> bool:
        """Whether it may do whatever pays. The forced modes are the paper's."""
        return self.settings.mode == "auto"

    @property
    def looks_up(self) -> bool:
        return self.adaptive and self.settings.lookup

    @property
    def longest(self) -> int:
        return self.widths.lengths[-1]

    @property
    def batch_too_large(self) -> bool:
        """Whether the engine verifies no draft at its present batch size."""
        return self.widths.max_width == 1

    @property
    def usual_acceptance(self) -> float:
        known = [record.acceptance for record in self.tails.values()]
        right, judged = sum(a.right for a in known), sum(a.judged for a in known)
        return right / judged if judged else FIRST_ACCEPTANCE

    @property
    def uses_confidences(self) -> bool:
        """Whether rows are shared out, or outcomes chosen, by the drafter's confidences."""
        plan = self.plan
        waits_for_branches = self.adaptive and plan.wait and plan.ahead
        return self.prices is not None or plan.branches > 0 or waits_for_branches

    @property
    def lookup_wait(self) -> float:
        """How long the target should wait for the lookup, where it does not for a tail.

        With no wait, a match is used from its second token on, which keeps about half its worth.
        """
        pays = self._lookup_profit / 2 > self.batch * self.plan.rate * self.round_trip
        return JITTER_SECONDS + 3 * self.round_trip if pays and self._may_wait else 0.0

    def observe(self, step: Step, commits: Sequence[Commit]) -> None:
        expected = abs(self.step(step.rows) - step.seconds) < SURPRISE * step.seconds
        self._plan_age += step.seconds if expected else inf
        self.step_time.observe(step.rows, step.seconds)
        self.batch = max(1, step.batch)
        self._drafted_rows += RECENT * (step.rows / self.batch - 1 - self._drafted_rows)
        plain = step.rows <= self.batch * (1 + self.local.length)
        self._plain_steps = self._plain_steps + 1 if plain else 0
        self.widths.observe(step, commits)
        self.steps += 1

    def observe_missed_wait(self, sequence: SequenceState, waited: float) -> None:
        """A step has run with no answer from us. A tail that used up the wait goes on probation."""
        sent = sequence.sent  # its wait began at the commit, a little before the step's did
        if sequence.tail and sent and waited >= 0.8 * min(sent.wait, MIN_WAIT_CAP) > 0:
            self.tail(sequence.tail).probation = PROBATION

    def replan(self, batches: Mapping[str | None, Batch], stepped: int) -> None:
        """`stepped`: how many sequences the last verdict was about."""
        if not self.step_time:
            return
        self.batch = max(self.batch, stepped)
        placed = {tail: batch for tail, batch in batches.items() if tail and batch.sequences}
        trying = self.steps % TRY_EVERY == 0
        most = self._most_branches(placed)
        situation = size_class(self.batch), self.widths.max_width, trying, most >= 1, *placed
        if self._plan_age >= REPLAN_SECONDS or situation != self._planned_for:
            self._plan_age = 0.0
            self._planned_for = situation
            everyone = [each for batch in batches.values() for each in batch.sequences.values()]
            self._plain_tokens = self.local.tokens_per_step(everyone)
            self._choose(placed, trying, most, len(batches[None].sequences) / (len(everyone) or 1))
            self.prices = self._prices(everyone, trying)
        unused = self._skips or not self.plan.length
        self.probing = unused and not (self.batch_too_large or self.steps % PROBE_EVERY)
        if self.probing and self._probed_at != self.steps:  # a step may have several plans
            self._probed_at = self.steps
            if not self.plan.length:
                self.own_time.age()
            for tail in placed:
                self.tail(tail).before_probe(drafting=self.plan.length > 0)
        self.limit = self.plan.length
        if self.batch_too_large:
            return
        if self.settings.length or self.settings.mode == "hybrid":
            self.limit = self.limit or self.widths.lengths[0]
        if self.looks_up:
            self._plan_lookups(batches.values())

    def wait_timeout(self, batch: Batch) -> float:
        """How long the target should wait for this batch's tail now; 0 if it should not."""
        capacity, forced = batch.capacity, self.settings.mode == "ordinary"
        if not (capacity and self.plan.wait) or capacity.busy:
            return 0.0
        record = self.tail(capacity.tail)
        if record.probation and not forced:
            return 0.0
        # A stale call may have to end before the fresh one, and either may be slow.
        call = record.time.predict(len(batch.sequences), self.plan.length + self.plan.lead)
        return 1.0 if forced or not call else JITTER_SECONDS + 3 * call

    def slack(self, tail: str, sequences: int) -> float:
        """Seconds that a call beside a step should leave of it."""
        if not self.widths.padded or sequences == 1:
            return 0.0
        return SPREADS * self.tail(tail).time.spread(sequences)

    def step(self, rows: float) -> float:
        return self.step_time.predict(rows) if self.step_time else 0.0

    @property
    def plain_step(self) -> float:
        """Seconds, without our drafts."""
        return self.step(self.batch * (1 + self.local.length))

    @property
    def usual_step(self) -> float:
        return self.step(self.batch * (1 + self._drafted_rows))

    def expected_rate(self, tail: str, sequences: int, acceptance: float) -> float:
        """Accepted tokens a second that this tail would yield for one of that many sequences."""
        record, step = self.tail(tail), self.usual_step
        if not record.tried or not self.step_time:
            return UNTRIED
        totals = accumulate(acceptance**n for n in range(1, self.longest + 1))
        return max(g / (step + record.time.predict(sequences, n)) for n, g in enumerate(totals, 1))

    def _most_branches(self, batches: Mapping[str, Batch]) -> float:
        """For each sequence, that all of these tails have room for."""
        if not (self.adaptive and self.holds_branches):
            return 0.0
        rooms = (
            min(batch.room_for_branches, self.tail(tail).most_branches) / len(batch.sequences)
            for tail, batch in batches.items()
        )
        return min(rooms, default=0.0)

    def _choose(
        self, batches: Mapping[str, Batch], trying: bool, most_branches: float, unseated: float
    ) -> None:
        mode, lengths = self.settings.mode, self.widths.allowed_lengths()
        plain = self._plain_tokens / self.plain_step
        if self.batch_too_large:
            self.plan = policy.Plan(0, False, False, plain)
            return
        if helped := self._helped(batches, lengths[-1]):
            costs = self._cost_model(helped, most_branches)
            self.plan = policy.choose(costs, lengths, mode, unseated)
            if trying and self.plan.length:
                self.plan = self._trial(costs)
        elif batches:
            self.plan = policy.Plan(0, False, False, plain)
        else:  # the next sequence starts on the plan that there is
            self.plan = replace(self.plan, rate=plain)

    def _helped(self, batches: Mapping[str, Batch], longest: int) -> dict[str, list[SequenceState]]:
        """By tail, the sequences to draft for: all but those that a local drafter does as well."""
        helped = {tail: list(batch.sequences.values()) for tail, batch in batches.items()}
        if not ((local := self.local).length and self.adaptive):
            return helped
        length = self.plan.length or min(longest, local.length + 2)
        for record in map(self.tail, batches):
            gains.choose_levels(local, record, length)
        helped = {tail: [s for s in each if not s.skipped] for tail, each in helped.items()}
        self._skips = any(len(helped[tail]) < len(batches[tail].sequences) for tail in batches)
        return {tail: sequences for tail, sequences in helped.items() if sequences}

    def _trial(self, costs: policy.CostModel) -> policy.Plan:
        """A plan that waits, to time the link again. Or else a wider and a narrower, in turns."""
        plan, turn, mode = self.plan, self.steps // TRY_EVERY, self.settings.mode
        link = self.link_time
        if turn % 2 and not plan.wait and link.best < link.seconds / 2:
            hopeful = replace(costs, round_trip=costs.round_trip - link.seconds + link.best)
            if (trial := policy.choose(hopeful, self.widths.allowed_lengths(), mode)).wait:
                return trial
        if lengths := self.widths.next_to(plan.length, wider=turn % 4 in (1, 2)):
            trial = policy.best_plan(costs, lengths, mode)
            if trial.rate > 0.9 * plan.rate or turn % 8 < 2:  # one that looks poor gets fewer turns
                plan = trial
        # Drafting ahead shows what a call for fewer sequences takes. It doubles the round's work.
        plan = replace(plan, ahead=True) if self.adaptive and turn % 3 == 0 else plan
        return replace(plan, branches=plan.branches or 1) if costs.branching else plan

    def _prices(self, sequences: Sequence[SequenceState], trying: bool) -> Floats | None:
        """A row delays the whole batch. One price for all gives the rows to the likeliest."""
        fixed = self.settings.length or self.settings.mode == "hybrid"
        if fixed or self.batch_too_large or (self.widths.padded and self.batch > 1):
            return None
        others = (self.batch - 1) * (1 + self._drafted_rows)
        lengths = range(1, self.widths.allowed_lengths()[-1] + 1)
        # All sequences decide at once, so each is charged as if a quarter of them added rows too.
        alike = max(1.0, self.batch / 4)
        if self.batch == 1:
            steps = [self.step(self.widths.of(length)) for length in lengths]
        else:
            steps = [self.step(others + 1 + length * alike) for length in lengths]
        worth = self.batch * self.plan.rate / alike
        if trying:  # rows get cheaper until a step has some, so that wider steps are timed
            worth /= 2 + self._plain_steps // TRY_EVERY
        # The delay counts twice for the others that have no drafts: a burst ends with them.
        bare = sum([not ((s.tail and self.plan.length) or s.draft.match) for s in sequences])
        if bare > 1:
            worth *= 1 + (bare - 1) / len(sequences)
        base = self.step(others + 1 + self.local.length)
        return np.array([worth * (step - base) for step in steps])

    def _plan_lookups(self, batches: Iterable[Batch]) -> None:
        """Widens a padded step for the drafts at hand, and notes what new matches bring."""
        sequences = [
            sequence
            for batch in batches
            for sequence in batch.sequences.values()
            if sequence.draft.match or sequence.doubtful.tokens
        ]
        profit = 0.0
        if sequences:
            lengths = self.widths.filling(self.widths.allowed_lengths())
            added = gains.of_drafts(self.local, sequences, np.arange(lengths[-1]))
            if self.prices is None and not self.settings.length:
                self.limit = max(self.limit, self._padded_length(added, lengths))
            prices = np.zeros(self.limit) if self.prices is None else self.prices
            new = added[[not sequence.offered.tokens for sequence in sequences], : len(prices)]
            profit = float(policy.profits(new, prices[: lengths[-1]]).max(axis=1).sum())
        self._lookup_profit += (profit - self._lookup_profit) / 32  # matches begin that seldom

    def _padded_length(self, added: Floats, lengths: Sequence[int]) -> int:
        """The length at which drafts that add so much give the most tokens a second."""
        totals = [0.0, *added.sum(axis=0).cumsum().tolist()]

        def rate(length: int) -> float:
            tokens = self.batch * self._plain_tokens + totals[length]
            return tokens / self.step(self.batch * self.widths.of(length))

        best = max(lengths, key=rate)
        return best if rate(best) > policy.MARGIN * rate(0) else 0

    def _cost_model(
        self, batches: Mapping[str, list[SequenceState]], most_branches: float
    ) -> policy.CostModel:
        sizes = {tail: len(sequences) for tail, sequences in batches.items()}
        size, padded = self.batch, self.widths.padded
        records = [self.tail(tail) for tail in batches]
        ours = min(sum(sizes.values()), size)  # some may be in their prefill
        if sum(sizes.values()) <= FEW:
            acceptance = fmean(
                record.acceptance_for(sequence)
                for record in records
                for sequence in batches[record.name]
            )
        else:
            acceptance = fmean([record.usual_acceptance for record in records], [*sizes.values()])

        def step(length: float) -> float:
            return self.step(size * self.widths.of(length) if padded else size + ours * length)

        def call(sequences: float, tokens: int) -> float:
            return max([each.time.predict(sequences / len(records), tokens) for each in records])

        slack = max(map(self.slack, sizes, sizes.values()))
        floor = None
        if self.local.length:
            sequences = chain.from_iterable(batches.values())
            floor = gains.floor(self.local, self._plain_tokens, sequences, acceptance, self.longest)
        branching = None
        if most_branches >= 1:
            token_seconds = max([each.time.branch_token * sizes[each.name] for each in records])
            second_choice = fmean([record.second_choice for record in records])
            own_seconds = self.own_time.branch * ours
            branching = policy.Branching(most_branches, token_seconds, own_seconds, second_choice)
        return policy.CostModel(
            acceptance,
            ours,
            size,
            step,
            call,
            self.round_trip,
            padded,
            slack,
            floor,
            self._may_wait,
            branching,
        )
