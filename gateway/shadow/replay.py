"""Replays finished answers with one tail, as a target that waits for each draft would.

The tail drafts from the answer so far. Its tokens are verified up to the first wrong one, and the
next draft starts after that. So every token of an answer but the first is verified exactly once.
"""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from spectre.gateway.runtime.dispatch import DraftDispatcher
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.pair import DrafterPair, PairSpec
from spectre.gateway.shadow.measures import ReplayStats, TargetTimes
from spectre.gateway.shadow.tokens import Sample
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.speculation.messages import Call, CallFailed, Drafted, Event, Settings
from spectre.gateway.speculation.planner import Planner

LENGTHS = (3, 2, 5)  # in turn, which tells a call's overhead from a token's time
MAX_BATCH = 8
MAX_FAILURES = 3  # of one answer, after which it is given up


@dataclass(eq=False, repr=False)
class ReplayedAnswer:
    sequence: int
    sample: Sample
    position: int = 1  # the first token comes out of the prefill
    accepted: int = 0
    prefilled: bool = False  # on the tail

    @property
    def remaining(self) -> int:
        return len(self.sample.output) - self.position

    def request(self, count: int) -> DraftRequest:
        return DraftRequest(self.sequence, self.sample.output, self.position, (), count)

    def verify(self, draft: Sequence[int]) -> None:
        """An empty draft is a wrong one, as in real drafting."""
        truth = self.sample.output[self.position : self.position + max(1, len(draft))]
        accepted = common_length(draft, truth)
        self.position += min(accepted + 1, len(truth))
        self.accepted += accepted


class Replay:
    """Replays answers on one tail replica: one call at a time, at the lowest priority."""

    def __init__(
        self,
        queue: deque[Sample],
        times: TargetTimes,
        metrics: DraftMetrics,
        ended: Callable[[ReplayedAnswer | None], None],
    ) -> None:
        """The replicas of a drafter share a `queue`. `ended` gets None for one given up."""
        self.stats = ReplayStats()
        self.answers: deque[ReplayedAnswer] = deque()
        self._queue = queue
        self._times = times
        self._ended = ended
        self._planner = Planner(Settings())  # by its estimates, a pair shortens long prompts
        self._prompts: dict[int, tuple[Sequence[int], str | None]] = {}
        self._dispatcher = DraftDispatcher(
            self, self._prompts, metrics, self._handle, self._planner.own_time
        )
        self._pair: DrafterPair | None = None
        # The call in flight, its answers, and whether its time counts.
        self._call: tuple[Call, list[ReplayedAnswer], bool] | None = None
        self._numbers = itertools.count(1)
        self._turns = itertools.count()
        self._calls_by_size = Counter[int]()

    def use(self, spec: PairSpec | None) -> None:
        """Replay with this pair, or stop. Call it after a change in the config, tail or queue."""
        if self._pair and self._pair.spec != spec:
            pair = self._pair
            self._pair = self._call = None
            self._dispatcher.close()
            pair.end()
            for answer in list(self.answers):
                self._end(answer)
        if spec and not self._pair:
            self._pair = DrafterPair(spec, self._planner, self, self._times.prefill_rate)
        self._call_next()

    def _call_next(self) -> None:
        if (pair := self._pair) is None or self._call:
            return
        self._admit(pair)
        if not self.answers:
            return
        tail, tail_queue = pair.tail.config, pair.tail.queue
        answers = [answer for answer in self.answers if not answer.prefilled][:1] or self._batch()
        self._calls_by_size[len(answers)] += 1
        length = LENGTHS[self._calls_by_size[len(answers)] % len(LENGTHS)]
        length = min(length, tail.limits.draft_steps, max(answer.remaining for answer in answers))
        requests = tuple(answer.request(length) for answer in answers)
        url, prefilled = tail.endpoint.url, answers[0].prefilled
        seconds = self._planner.tail(url).time.predict(len(answers), length)
        call = Call(next(self._numbers), url, requests, length, not prefilled, seconds)
        # Beside a tail's own users a call is slower, so it counts only for want of any other.
        self._call = call, answers, prefilled and not (tail_queue.busy and self.stats.call_ms())
        self._dispatcher.call(call, pair, time.monotonic())

    def _admit(self, pair: DrafterPair) -> None:
        if not self._queue:
            return
        capacity, tail_queue, before = pair.capacity(), pair.tail.queue, len(self.answers)
        alone = not (capacity.shared or tail_queue.scheduler.targets - {self})
        max_sequences = (
            0 if capacity.draining else min(capacity.max_sequences, MAX_BATCH) if alone else 1
        )
        if slots := pair.spec.engine.facts.slots:
            lent = min(capacity.max_sequences, slots, 1 << 20)
            self.stats.max_sequences = max(self.stats.max_sequences or 1, lent)
        while self._queue and len(self.answers) < max_sequences:
            samples = (*(answer.sample for answer in self.answers), self._queue[0])
            tokens = sum(min(len(s.prompt) + len(s.output), capacity.window) for s in samples)
            if self.answers and tokens > capacity.tokens:
                break
            sample, sequence = self._queue.popleft(), next(self._numbers)
            self._prompts[sequence] = sample.prompt, sample.cache_salt
            self.answers.append(ReplayedAnswer(sequence, sample))
            for rows, milliseconds in self._times.step_ms().items():
                self._planner.step_time.observe(rows, milliseconds / 1000)
        if len(self.answers) != before:
            tail_queue.demand(self, len(self.answers))

    def _batch(self) -> list[ReplayedAnswer]:
        """Mostly the largest power of two. The smaller ones take turns, to be timed as well."""
        doublings, turn = len(self.answers).bit_length() - 1, next(self._turns)
        size = 1 << (turn // 3 % doublings if doublings and not turn % 3 else doublings)
        self.answers.rotate(size)
        return list(self.answers)[:size]

    def _handle(self, event: Event) -> None:
        if not (isinstance(event, Drafted | CallFailed) and self._call):
            return
        call, answers, timed = self._call
        if event.call != call.call:
            return
        if isinstance(event, Drafted):
            if timed and all(result.tokens for result in event.results.values()):
                timing = len(answers), call.requests[0].count, event.seconds
                self.stats.timed(*timing)
                self._planner.tail(call.tail).time.observe(*timing)
            for answer in answers:
                self._take(answer, event.results.get(answer.sequence, DraftResult(())))
        for answer in answers:
            if isinstance(event, CallFailed) and event.rejected and len(answers) > 1:
                answer.prefilled = False  # so it is called alone, which shows whose fault it was
            elif isinstance(event, CallFailed) or not answer.remaining:
                self._end(answer)
        self._call = None
        self._call_next()

    def _take(self, answer: ReplayedAnswer, result: DraftResult) -> None:
        answer.prefilled = not result.prefilling and (answer.prefilled or bool(result.tokens))
        if not result.prefilling:
            answer.verify(result.tokens)
            self.stats.confidences |= bool(result.confidences)

    def _end(self, answer: ReplayedAnswer) -> None:
        """Only whole answers count: their starts are harder to predict than their ends."""
        self.answers.remove(answer)
        del self._prompts[answer.sequence]
        if pair := self._pair:
            pair.close(answer.sequence)
            pair.tail.queue.demand(self, len(self.answers))
        if not answer.remaining:
            self.stats.add(answer.sample, answer.accepted)
            self._ended(answer)
        elif (failures := answer.sample.failures + 1) < MAX_FAILURES:
            self._queue.appendleft(replace(answer.sample, failures=failures))
        else:
            self._ended(None)
