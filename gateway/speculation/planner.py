"""Keeps one target's estimates, and turns them into a plan and prices for each round."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from operator import mul

from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS, Commit, Step
from spectre.gateway.speculation import policy
from spectre.gateway.speculation.estimates import StepTime
from spectre.gateway.speculation.history import History
from spectre.gateway.speculation.messages import Settings, TailCapacity
from spectre.gateway.speculation.profile import CallTime, Profile
from spectre.gateway.speculation.proposer import Proposer
from spectre.gateway.speculation.records import FIRST_ACCEPTANCE, TailRecord
from spectre.gateway.speculation.search_budget import SearchBudget
from spectre.gateway.speculation.sequence import Hint, Track

FIRST_LENGTH = 3
UNTRIED = 1e9  # the promise of a tail of which too little is known, so that it gets tried
# A width that is never used is never measured, so other ones are tried once in so many rounds.
TRY_EVERY = 24
PROBE_EVERY = 16  # while drafting is off, one sequence gets a draft, to see what it is worth
FIRST_ROUND_TRIP = 0.002  # seconds from a verdict to its answer, until measured
SPREADS = 4  # of a call's time, left free for a crowd: one late call costs all of it a step


def _millis(seconds: float) -> float:
    return max(0.001, round(1000 * seconds, 3))


class Planner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.proposer, self.history, self.step_time = Proposer(), History(), StepTime()
        self.searches = SearchBudget()
        self.tails: dict[str, TailRecord] = {}
        self.tails_configured = False
        # What verifying 1, 2, ... tokens of one sequence costs, in tokens that the time is worth.
        # None where steps are padded, and all sequences have the same `limit`.
        self.prices: tuple[float, ...] | None = None
        self.batch = 1
        self.probing = False
        self.round_trip = FIRST_ROUND_TRIP
        self._lookup_profit = 0.0  # tokens a round, from matches that begin at a verdict
        self._rounds = self._longest = 0
        self._max_width = MAX_DRAFT_TOKENS  # that the engine allows at its present batch size
        self._drafted_rows = 0.0  # for each sequence, lately
        self.set_widths((FIRST_LENGTH + 1,))

    def set_widths(self, widths: Sequence[int]) -> None:
        self._widths = sorted({w for w in widths if 1 <= w <= MAX_DRAFT_TOKENS // 4}) or [1]
        self._ragged, self._seen_ragged = not policy.is_padded(self._widths), False
        self._lengths = [width - 1 for width in self._widths if width > 1] or [1]
        mode, fixed = self.settings.mode, self.settings.length
        if fixed:
            self._lengths = [min(fixed, self._lengths[-1])]
        self.limit = min(self._lengths, key=lambda length: abs(length - FIRST_LENGTH))
        self.plan = policy.Plan(self.limit, mode != "parallel", mode in ("auto", "parallel"))
        self.prices = None

    def configure(self, settings: Settings, tails: Collection[str]) -> None:
        self.tails = {name: record for name, record in self.tails.items() if name in tails}
        self.tails_configured = bool(tails)
        if settings != self.settings:
            self.settings = settings
            self.set_widths(self._widths)

    def tail(self, name: str) -> TailRecord:
        return self.tails.get(name) or self.tails.setdefault(name, TailRecord(name))

    @property
    def free(self) -> bool:
        """Whether it may do whatever pays. The forced modes are the paper's."""
        return self.settings.mode == "auto"

    @property
    def longest(self) -> int:
        return self._lengths[-1]

    @property
    def batch_too_large(self) -> bool:
        """Whether the engine verifies no draft at its present batch size."""
        return self._max_width == 1

    @property
    def usual_acceptance(self) -> float:
        known = [record.acceptance for record in self.tails.values()]
        right, judged = sum(a.right for a in known), sum(a.judged for a in known)
        return right / judged if judged else FIRST_ACCEPTANCE

    @property
    def asks_first(self) -> bool:
        """Whether the target should wait for the lookup, even where it does not for a tail.

        Otherwise a match is used from its second token on, which keeps about half its worth.
        """
        return self._lookup_profit / 2 > self.batch * self.plan.rate * self.round_trip

    def profile(self, tail: str) -> Profile | None:
        """None until enough has been measured."""
        record = self.tails.get(tail)
        if not (record and record.tried and self.step_time and (lines := record.time.lines())):
            return None
        return Profile(
            step_ms={rows: _millis(seconds) for rows, seconds in self.step_time.curve().items()},
            widths=tuple(sorted({1, *self._widths})),
            call_ms={size: CallTime(*map(_millis, line)) for size, line in lines.items()},
            acceptance=round(record.usual_acceptance, 3),
            copied=round(self.proposer.copied.rate(0.0, 1), 3),
            confidences=record.confides,
            round_trip_ms=_millis(self.round_trip),
        )

    def observe(self, step: Step, prompt_answer: bool) -> None:
        """`prompt_answer`: the target waited for this step's drafts, and we had them at hand."""
        self.step_time.observe(step.rows, step.seconds)
        self.batch = max(1, step.batch)
        self._drafted_rows += 0.2 * (step.rows / self.batch - 1 - self._drafted_rows)
        self._longest = max(self._longest, step.width - 1)
        self._max_width = step.max_width or MAX_DRAFT_TOKENS
        self._rounds += 1
        if prompt_answer:
            self.observe_round_trip(step.waited)

    def observe_padding(self, step: Step, commits: Sequence[Commit]) -> None:
        """Corrects the guess that was made from the widths, by a step with unequal drafts."""
        if self._seen_ragged or self._widths[-1] > len(self._widths):
            return
        if step.rows < step.batch * step.width:
            self._ragged = self._seen_ragged = True
        elif self._ragged and any(commit.verified < step.width - 1 for commit in commits):
            self._ragged = False

    def observe_round_trip(self, seconds: float, weight: float = 0.1) -> None:
        self.round_trip += weight * (min(seconds, 3 * self.round_trip + 1e-3) - self.round_trip)

    def replan(
        self, tracks: Sequence[Track], unguessed: Sequence[Track], crowd: Mapping[str, int]
    ) -> None:
        """`tracks` were in the last step, beside the `crowd` on each tail. `unguessed` have only
        what was just looked up."""
        if not (tracks or crowd) or not self.step_time:
            return
        self.batch = max(self.batch, len(tracks))
        if self.batch_too_large:
            self.plan = policy.Plan(0, False, False, 1 / self.step(self.batch))
            self.limit, self.prices, self.probing = 0, None, False
            return
        # A little further at a time: past what was measured, the step time is only a hope.
        lengths = self._lengths[: 2 + sum(length <= self._longest for length in self._lengths)]
        lengths = [length for length in lengths if length < self._max_width] or lengths[:1]
        trying = self._rounds % TRY_EVERY == 0
        self.plan = self._plan([track for track in tracks if track.tail], crowd, lengths, trying)
        self.probing = not self.plan.length and self._rounds % PROBE_EVERY == 0
        self.limit, self.prices = self.plan.length, None
        if self.settings.length or self.settings.mode == "hybrid":
            self.limit = self.limit or lengths[0]
        elif crowd and self.limit:
            pass  # it has no chances to go by, and sets the step's width
        elif self._ragged or self.batch == 1:
            self.prices = self._prices(lengths[-1], 0.5 if trying else 1.0)
        elif self.free:
            self.limit = max(self.limit, self._padded_length(tracks, lengths))
        prices = self.prices or (0.0,) * self.limit
        profit = sum(max(policy.profits((h.chance for h in t.guess), prices)) for t in unguessed)
        self._lookup_profit += (profit - self._lookup_profit) / 32

    def limits(self, guess: Sequence[Hint]) -> tuple[int, ...]:
        """For a step that starts at each token of the guess, how many to verify."""
        if not (prices := self.prices):
            return ()
        chances, least = [hint.chance for hint in guess], int(not self.free)
        return tuple(
            max(least, policy.worth_verifying(chances[at : at + len(prices)], prices))
            for at in range(len(chances))
        )

    def wait_for(self, offer: TailCapacity, sequences: int) -> float:
        """How long the target should wait for this tail now."""
        if not self.plan.wait or offer.busy:
            return 0.0
        if self.tail(offer.tail).probation and self.settings.mode != "ordinary":
            return 0.0
        return self.patience(offer.tail, sequences)

    def patience(self, tail: str, sequences: int) -> float:
        """How long the target may wait: a stale call may have to end before the fresh one."""
        call = self.tail(tail).time.predict(sequences, self.plan.length + 1)
        return 1.0 if self.settings.mode == "ordinary" or not call else 0.02 + 3 * call

    def step(self, rows: float) -> float:
        return self.step_time.predict(rows) if self.step_time else 0.0

    @property
    def usual_step(self) -> float:
        return self.step(self.batch * (1 + self._drafted_rows))

    def promise(self, track: Track, tail: str, sequences: int) -> float:
        """Accepted tokens a second that this tail would yield, with that many sequences."""
        record = self.tail(tail)
        if not record.tried or not self.step_time:
            return UNTRIED
        right, step = record.acceptance_for(track), self.usual_step
        gains = accumulate(right**n for n in range(1, self.longest + 1))
        return max(g / (step + record.time.predict(sequences, n)) for n, g in enumerate(gains, 1))

    def _plan(
        self,
        tracks: Sequence[Track],
        crowd: Mapping[str, int],
        lengths: Sequence[int],
        trying: bool,
    ) -> policy.Plan:
        if not (tracks or crowd):  # the next sequence starts on the plan that there is
            plan = self.plan
            return policy.Plan(plan.length, plan.wait, plan.ahead, 1 / self.step(self.batch))
        cost_model = self._cost_model(tracks, crowd)
        plan = policy.choose(cost_model, lengths, self.settings.mode)
        if trying and plan.length:
            at = self._lengths.index(plan.length) + (1 if self._rounds // TRY_EVERY % 2 else -1)
            length = self._lengths[min(max(at, 0), len(self._lengths) - 1)]
            if length < self._max_width:
                plan = policy.appraise(cost_model, length, self.settings.mode)
        return plan

    def _prices(self, longest: int, discount: float) -> tuple[float, ...]:
        """A row delays the whole batch. One price for all shares out the rows by their chance."""
        others = (self.batch - 1) * (1 + self._drafted_rows)
        worth, base = discount * self.batch * self.plan.rate, self.step(others + 1)
        if self.batch == 1:
            widths = (self._width(n) for n in range(1, longest + 1))
            return tuple(worth * (self.step(width) - base) for width in widths)
        # All sequences decide at once, so each is charged as if a few others added rows too.
        crowd = max(1.0, self.batch / 4)
        return tuple(
            worth * (self.step(others + 1 + n * crowd) - base) / crowd
            for n in range(1, longest + 1)
        )

    def _padded_length(self, tracks: Sequence[Track], lengths: Sequence[int]) -> int:
        """The length at which the guesses at hand give the most tokens a second."""
        gains = [0.0] * lengths[-1]
        for track in tracks:
            for at, gain in enumerate(
                accumulate((h.chance for h in track.guess[: len(gains)]), mul)
            ):
                gains[at] += gain

        def rate(n: int) -> float:
            return (self.batch + sum(gains[:n])) / self.step(self.batch * self._width(n))

        best = max(lengths, key=rate)
        return best if rate(best) > policy.MARGIN * rate(0) else 0

    def _width(self, length: float) -> int:
        return next((w for w in self._widths if w >= 1 + length), self._widths[-1])

    def _cost_model(self, tracks: Sequence[Track], crowd: Mapping[str, int]) -> policy.CostModel:
        batch, count = self.batch, len(tracks) + sum(crowd.values())
        ours = min(count, batch)  # some of the crowd may be in their prefill
        times = [self.tail(tail).time for tail in {*crowd, *(t.tail for t in tracks)} if tail]
        right = sum(self.tail(track.tail or "").acceptance_for(track) for track in tracks)
        right += sum(size * self.tail(tail).usual_acceptance for tail, size in crowd.items())

        def step(length: float) -> float:
            return self.step(batch + ours * length if self._ragged else batch * self._width(length))

        return policy.CostModel(
            acceptance=right / count,
            sequences=ours,
            batch=batch,
            step=step,
            call=lambda size, tokens: max(t.predict(size / len(times), tokens) for t in times),
            round_trip=self.round_trip,
            padded=not self._ragged,
            slack=SPREADS * max(t.spread(ours / len(times)) for t in times) if crowd else 0.0,
        )
