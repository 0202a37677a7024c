"""Walks finished answers with one tail, as a target that waits for each draft would.

The tail drafts from the answer so far. Its tokens are judged up to the first wrong one, and the
next draft starts after that. So every token of an answer but the first is judged exactly once.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from spectre.gateway.runtime.dispatch import DraftDispatcher
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.pair import DrafterPair, PairSpec
from spectre.gateway.shadow.measures import Findings, TargetPace
from spectre.gateway.shadow.tokens import Sample
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.messages import Call, CallFailed, Drafted, Event, Settings
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.vocabulary.base import shared

LENGTHS = (3, 2, 5)  # in turn, which tells a call's overhead from a token's time
MAX_BATCH = 8
MAX_FAILURES = 3  # of one answer, after which it is given up


@dataclass(eq=False, repr=False)
class Walk:
    sequence: int
    sample: Sample
    position: int = 1  # the first token comes out of the prefill
    right: int = 0
    warm: bool = False  # the tail has read the prompt

    @property
    def left(self) -> int:
        return len(self.sample.output) - self.position

    def ask(self, count: int) -> DraftRequest:
        return DraftRequest(
            self.sequence, tuple(self.sample.output[: self.position]), count, self.position
        )

    def judge(self, guess: Sequence[int]) -> None:
        """An empty guess is a wrong one, as in real drafting."""
        truth = self.sample.output[self.position : self.position + max(1, len(guess))]
        right = shared(guess, truth)
        self.position += min(right + 1, len(truth))
        self.right += right


class Replay:
    """One call at a time, with the least worth that the tail's draft scheduler knows."""

    def __init__(
        self,
        queue: deque[Sample],
        pace: TargetPace,
        metrics: DraftMetrics,
        ended: Callable[[Walk | None], None],
    ) -> None:
        """The replicas of a drafter share a `queue`. `ended` gets None for one given up."""
        self.findings = Findings()
        self.walks: deque[Walk] = deque()
        self._queue, self._pace, self._ended = queue, pace, ended
        self._planner = Planner(Settings())  # by its estimates, a pair shortens long prompts
        self._prompts: dict[int, tuple[Sequence[int], str | None]] = {}
        self._dispatcher = DraftDispatcher(self, self._prompts, metrics, self._handle)
        self._pair: DrafterPair | None = None
        self._call: tuple[Call, list[Walk], bool] | None = None  # and whether its time counts
        self._numbers, self._turns = itertools.count(1), itertools.count()
        self._calls_by_size = Counter[int]()

    def use(self, spec: PairSpec | None) -> None:
        """After any change in the config, the tail or the queue."""
        if self._pair and self._pair.spec != spec:
            pair, self._pair, self._call = self._pair, None, None
            self._dispatcher.close()
            pair.end()
            for walk in list(self.walks):
                self._end(walk)
        if spec and not self._pair:
            self._pair = DrafterPair(spec, self._planner, self, self._pace.prefill_rate)
        self._go_on()

    def _go_on(self) -> None:
        if (pair := self._pair) is None or self._call:
            return
        self._admit(pair)
        if not self.walks:
            return
        tail, tail_queue = pair.watch.tail, pair.watch.tail_queue
        walks = [walk for walk in self.walks if not walk.warm][:1] or self._batch()
        self._calls_by_size[len(walks)] += 1
        length = LENGTHS[self._calls_by_size[len(walks)] % len(LENGTHS)]
        length = min(length, tail.terms.draft_steps, max(walk.left for walk in walks))
        asks = tuple(walk.ask(length) for walk in walks)
        url, warm = tail.endpoint.url, walks[0].warm
        seconds = self._planner.tail(url).time.predict(len(walks), length)
        call = Call(next(self._numbers), url, asks, warm, seconds, worth=0.0)
        # Beside a tail's own users a call is slower, so it counts only for want of any other.
        self._call = call, walks, warm and not (tail_queue.busy and self.findings.call_ms())
        self._dispatcher.call(call, pair)

    def _admit(self, pair: DrafterPair) -> None:
        if not self._queue:
            return
        offer, tail_queue, before = pair.offer(), pair.watch.tail_queue, len(self.walks)
        alone = not (offer.shared or tail_queue.scheduler.borrowers - {self})
        seats = 0 if offer.draining else min(offer.max_sequences, MAX_BATCH) if alone else 1
        if slots := pair.spec.engine.facts.slots:
            self.findings.seats = max(
                self.findings.seats or 1, min(offer.max_sequences, slots, 1 << 20)
            )
        while self._queue and len(self.walks) < seats:
            samples = (*(walk.sample for walk in self.walks), self._queue[0])
            tokens = sum(min(len(s.prompt) + len(s.output), offer.window) for s in samples)
            if self.walks and tokens > offer.tokens:
                break
            sample, sequence = self._queue.popleft(), next(self._numbers)
            self._prompts[sequence] = sample.prompt, sample.cache_salt
            self.walks.append(Walk(sequence, sample))
            for rows, milliseconds in self._pace.step_ms().items():
                self._planner.step_time.observe(rows, milliseconds / 1000)
        if len(self.walks) != before:
            tail_queue.demand(self, len(self.walks))

    def _batch(self) -> list[Walk]:
        """Mostly the largest power of two. The smaller ones take turns, to be timed as well."""
        doublings, turn = len(self.walks).bit_length() - 1, next(self._turns)
        size = 1 << (turn // 3 % doublings if doublings and not turn % 3 else doublings)
        self.walks.rotate(size)
        return list(self.walks)[:size]

    def _handle(self, event: Event) -> None:
        if not (isinstance(event, Drafted | CallFailed) and self._call):
            return
        call, walks, timed = self._call
        if event.call != call.call:
            return
        if isinstance(event, Drafted):
            if timed and all(reply.tokens for reply in event.results.values()):
                timing = len(walks), call.requests[0].count, event.seconds
                self.findings.timed(*timing)
                self._planner.tail(call.tail).time.observe(*timing)
            for walk in walks:
                self._take(walk, event.results.get(walk.sequence, DraftResult(())))
        for walk in walks:
            if isinstance(event, CallFailed) and event.rejected and len(walks) > 1:
                walk.warm = False  # so its next call is its own, and shows whose fault it was
            elif isinstance(event, CallFailed) or not walk.left:
                self._end(walk)
        self._call = None
        self._go_on()

    def _take(self, walk: Walk, reply: DraftResult) -> None:
        walk.warm = not reply.prefilling and (walk.warm or bool(reply.tokens))
        if not reply.prefilling:
            walk.judge(reply.tokens)
            self.findings.confidences |= bool(reply.confidences)

    def _end(self, walk: Walk) -> None:
        """Only whole answers count: their starts are harder to guess than their ends."""
        self.walks.remove(walk)
        del self._prompts[walk.sequence]
        if pair := self._pair:
            pair.close(walk.sequence)
            pair.watch.tail_queue.demand(self, len(self.walks))
        if not walk.left:
            findings = self.findings
            findings.answers += 1
            findings.tokens += walk.position - 1
            findings.right += walk.right
            findings.copied += walk.sample.copied
            self._ended(walk)
        elif (failures := walk.sample.failures + 1) < MAX_FAILURES:
            self._queue.appendleft(replace(walk.sample, failures=failures))
        else:
            self._ended(None)
