"""Keeps one target's estimates, and turns them into a plan for each round."""

from collections import defaultdict
from collections.abc import Sequence

from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS, Step

from . import policy
from .estimates import Acceptance, Calibration, DraftTime, StepTime
from .messages import Mode
from .track import Track

FIRST_LENGTH = 3
FIRST_ACCEPTANCE = 0.7
PRIOR_WEIGHT = 24  # tokens of a sequence's own that count as much as all other sequences
# A length that is never used is never measured, so a neighbour is tried once in so many rounds.
TRY_EVERY, TRY_EVERY_WHEN_OFF = 24, 64


class Planner:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.acceptance = Acceptance(memory=1024)
        self._calibrations = Calibration(), Calibration()  # for greedy and for sampled answers
        self.step_time = StepTime()
        self.draft_times: defaultdict[str, DraftTime] = defaultdict(DraftTime)
        self._rounds = 0
        self._batch, self._longest = 1, 0
        self.set_widths((FIRST_LENGTH + 1,))

    def set_widths(self, widths: Sequence[int]) -> None:
        self._widths = sorted({w for w in widths if 1 <= w <= MAX_DRAFT_TOKENS // 4}) or [1]
        # An engine that has every width needs no padding.
        self._ragged = self._widths[-1] == len(self._widths)
        self._lengths = [width - 1 for width in self._widths if width > 1] or [1]
        first = min(self._lengths, key=lambda length: abs(length - FIRST_LENGTH))
        self.plan = policy.Plan(first, self.mode != "parallel", self.mode != "ordinary")

    def set_mode(self, mode: Mode) -> None:
        if mode != self.mode:
            self.mode = mode
            self.set_widths(self._widths)

    def observe(self, step: Step) -> None:
        self.step_time.observe(step.rows, step.seconds)
        self._batch = step.batch
        self._longest = max(self._longest, step.width - 1)
        self._rounds += 1

    def learn(self, track: Track, confidences: Sequence[float], right: int, wrong: int) -> None:
        track.acceptance.observe(right, wrong)
        self.acceptance.observe(right, wrong)
        self._calibrations[track.sampled].observe(confidences, right, wrong)

    @property
    def usual_acceptance(self) -> float:
        return self.acceptance.rate(FIRST_ACCEPTANCE, PRIOR_WEIGHT)

    def replan(self, tracks: Sequence[Track]) -> None:
        """`tracks`: the sequences in the last step that a tail drafts for."""
        if not tracks or not self.step_time:
            return
        outlook = self._outlook(tracks)
        # One length further at a time: past what was measured, the step time is only a hope.
        reach = 1 + sum(length <= self._longest for length in self._lengths)
        plan = policy.choose(outlook, self._lengths[: max(reach, 2)], self.mode)
        every = TRY_EVERY if plan.length else TRY_EVERY_WHEN_OFF
        if self._rounds % every == 0:
            at = self._lengths.index(plan.length) if plan.length else -1
            at += 1 if self._rounds // every % 2 or not plan.length else -1
            length = self._lengths[min(max(at, 0), len(self._lengths) - 1)]
            plan = policy.appraise(outlook, length, self.mode)[1]
        self.plan = plan

    def limits(self, track: Track) -> tuple[int, ...]:
        """For a step that starts at each token of the guess, how many to verify."""
        if not (prices := self.plan.prices):
            return ()
        chances = list(map(self._calibrations[track.sampled].chance, track.confidences))
        least = int(self.mode != "auto")
        return tuple(
            max(least, policy.worth_verifying(chances[at : at + len(prices)], prices))
            for at in range(len(chances))
        )

    def patience(self, tail: str, sequences: int) -> float:
        """How long the target may wait: a stale call may have to end before the fresh one."""
        call = self.draft_times[tail].predict(sequences, self.plan.length + 1)
        return 1.0 if self.mode == "ordinary" or not call else 0.02 + 3 * call

    def _outlook(self, tracks: Sequence[Track]) -> policy.Outlook:
        usual, ours = self.usual_acceptance, len(tracks)
        batch = max(self._batch, ours)
        times = [self.draft_times[tail] for tail in {track.tail for track in tracks} if tail]

        def step(length: float) -> float:
            if self._ragged:
                return self.step_time.predict(batch + ours * length)
            width = next((w for w in self._widths if w >= 1 + length), self._widths[-1])
            return self.step_time.predict(batch * width)

        return policy.Outlook(
            acceptance=sum(track.acceptance.rate(usual, PRIOR_WEIGHT) for track in tracks) / ours,
            sequences=ours,
            batch=batch,
            step=step,
            call=lambda size, tokens: max(t.predict(size / len(times), tokens) for t in times),
            rows_cost=self._ragged or batch == 1,
        )
