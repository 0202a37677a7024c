"""One shadowed model: its sampled answers, on their way to each of its candidate tails."""

import asyncio
import logging
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from spectre.gateway import tasks
from spectre.gateway.runtime.manager import Shadowed, SpeculationManager
from spectre.gateway.runtime.pair import PairSpec, sharing, translating
from spectre.gateway.runtime.tail_replica import TailReplica
from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.exchange import MAX_BYTES, Reason, Skip
from spectre.gateway.shadow.forecast import Forecast
from spectre.gateway.shadow.helper import Helper
from spectre.gateway.shadow.measures import Findings, TargetPace
from spectre.gateway.shadow.metrics import ShadowMetrics
from spectre.gateway.shadow.question import ROUTES, Question, parse_question
from spectre.gateway.shadow.replay import Replay, Walk
from spectre.gateway.shadow.tap import Tap, Timing
from spectre.gateway.shadow.tokens import Sample, Source, TargetTokens
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.vocabulary.loader import LOADING

logger = logging.getLogger(__name__)

MAX_TAPS = 32  # answers that are being listened to, or wait to be tokenized
MAX_QUEUED = 32  # for each drafter
PATIENCE_SECONDS = 10.0  # for which answers wait for a drafter that has failed


@dataclass
class Pair:
    watch: TailReplica
    replay: Replay
    forecast: Forecast
    models: object = None  # what the two engines served while the findings were made


class Shadow:
    def __init__(
        self,
        target: Shadowed,
        source: Source,
        manager: SpeculationManager,
        metrics: ShadowMetrics,
        pace: TargetPace,
        simulating: asyncio.Lock | None = None,
    ) -> None:
        """Without `simulating` it predicts nothing by itself."""
        self.target, self.pace = target, pace
        self.pairs: dict[object, Pair] = {}  # by the tail's identity
        self.skipped = Counter[Reason]()
        self._helper = Helper()
        self.tokens = TargetTokens(source, manager.session, self._helper, self.refresh)
        self._manager, self._metrics, self._simulating = manager, metrics, simulating
        self._queues: dict[str, deque[Sample]] = {}  # by the drafter's name
        self._usable: set[str] = set()  # drafters with a replica that takes new answers
        self._giving_up: dict[str, asyncio.TimerHandle] = {}  # on those that have failed
        self._taps = 0
        self._heard = asyncio.Queue[Tap]()
        self._task = tasks.keep_running(self._tokenize, "shadow reader")
        self._warned: str | None = None
        self.configure(target, source)

    def configure(self, target: Shadowed, source: Source) -> None:
        """Pairs that stay keep what was learned about them."""
        before, self.pairs, self.target = self.pairs, {}, target
        self.tokens.configure(source)
        for tail in target.tails:
            self._queues.setdefault(tail.name, deque())
        for watch in self._manager.watches(target):
            key = watch.tail.identity, target.compression
            self.pairs[key] = before.pop(key) if key in before else self._new_pair(key, watch)
        for pair in before.values():
            _stop(pair)
        self.refresh()
        self._queues = {tail.name: self._queues[tail.name] for tail in target.tails}

    def refresh(self) -> None:
        """After any change in the config, the target's vocabulary or a tail."""
        specs = [(pair, self._pair(pair.watch)) for pair in self.pairs.values()]
        self._usable = {
            pair.watch.tail.name
            for pair, spec in specs
            if isinstance(spec, PairSpec) and pair.watch.tail.lend == "on"
        }
        for pair, spec in specs:  # first, since their answers go back to the queues
            if not isinstance(spec, PairSpec):
                self._use(pair, None)
        for pair, spec in sorted(specs, key=lambda each: each[0].replay.findings.answers):
            if isinstance(spec, PairSpec):
                self._use(pair, spec)
        self._review_queues()
        problem = self.tokens.watch.problem
        if problem not in (None, LOADING, self._warned):
            self._warned = problem
            logger.warning("cannot shadow %s yet: %s", self.target.model, problem)

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that have yet to end."""
        pairs, self.pairs = list(self.pairs.values()), {}
        self._queues.clear()
        self._usable.clear()
        for timer in self._giving_up.values():
            timer.cancel()
        running = [self._task, self.tokens.watch.task, *filter(None, map(_stop, pairs))]
        for task in running:
            task.cancel()
        return [*running, tasks.spawn(self._helper.close(), "shadow helper")]

    @property
    def pending(self) -> bool:
        """Whether any answer has yet to be replayed, or given up."""
        return any(self._queues.values()) or any(p.replay.walks for p in self.pairs.values())

    @property
    def backlog(self) -> list[int]:
        """The answers that wait for each usable drafter."""
        return [len(self._queues[name]) for name in self._usable]

    def tap(self, route: str, request: bytes) -> Tap | None:
        """For a request that was sampled. Whatever happens, the tap's `on_end` has to follow."""
        if route not in ROUTES:
            self.skip("route")
        elif len(request) > MAX_BYTES:
            self.skip("too_large")
        elif not self._usable:
            self.skip("no_drafter")
        elif self._taps >= MAX_TAPS or min(self.backlog) >= MAX_QUEUED:
            self.skip("backlog")
        else:
            self._taps += 1
            return Tap(route, request, self._heard.put_nowait)
        return None

    async def add(self, question: Question, answer: Answer, timing: Timing | None = None) -> None:
        """Raises Skip."""
        sample, tokens = await self.tokens.sample(question, answer)
        if timing:
            timed = tokens * answer.timed_share(streamed=timing.first_token is not None)
            if timing.first_token is None and answer.tokens:
                timed = answer.tokens
            self.pace.observe(timing, len(sample.prompt), round(timed))
        queues = [self._queues[name] for name in self._usable]
        if not (free := [queue for queue in queues if len(queue) < MAX_QUEUED]):
            raise Skip("backlog" if queues else "no_drafter")
        for queue in free:
            queue.append(sample)
        self.refresh()

    def skip(self, reason: Reason) -> None:
        self.skipped[reason] += 1
        self._metrics.skipped.labels(self.target.model, reason).inc()

    def problem(self, pair: Pair) -> str | None:
        spec = self._pair(pair.watch)
        if isinstance(spec, str):
            return spec
        return "lend is drain" if pair.watch.tail.lend == "drain" else None

    def profile(self, pair: Pair) -> Profile | None:
        target, lookup = self.target, self.target.settings.lookup
        return pair.replay.findings.profile(target.model, pair.watch.tail.name, self.pace, lookup)

    def status(self) -> list[dict[str, Any]]:
        return [self._describe(pair) for pair in self.pairs.values()]

    def _describe(self, pair: Pair) -> dict[str, Any]:
        findings, engine = pair.replay.findings, pair.watch.engine
        return {
            "name": pair.watch.tail.name,
            "url": pair.watch.tail.endpoint.url,
            "problem": self.problem(pair),
            "hazards": list(engine.facts.hazards) if engine else [],
            **pair.watch.tail_queue.status(),
            "answers": findings.answers,
            "tokens": findings.tokens,
            "acceptance": findings.acceptance and round(findings.acceptance, 3),
            "predicted_speed_up": pair.forecast.speed_up,
            "streams": pair.forecast.streams,
            "profile": msgspec.to_builtins(self.profile(pair), str_keys=True),
        }

    def _new_pair(self, key: object, watch: TailReplica) -> Pair:
        queue, ended = self._queues[watch.tail.name], partial(self._ended, key)
        replay = Replay(queue, self.pace, self._manager.metrics, ended)
        return Pair(watch, replay, Forecast(self._simulating))

    def _use(self, pair: Pair, spec: PairSpec | None) -> None:
        if spec:
            models = (
                self.tokens.served,
                spec.engine.facts.fingerprint,
                spec.engine.facts.model,
            )
            if models != pair.models:
                _stop(pair)
                pair.models, pair.replay.findings = models, Findings()
                pair.forecast = Forecast(self._simulating)
        pair.replay.use(spec)

    def _review_queues(self) -> None:
        """Answers wait a while for a tail that has failed, and not at all for any other."""
        lent = {tail.name for tail in self.target.tails if tail.lend == "on"}
        for name, queue in self._queues.items():
            if name in self._usable:
                if timer := self._giving_up.pop(name, None):
                    timer.cancel()
            elif name not in lent or self.tokens.watch.vocabulary is None:
                self._give_up(name)
            elif queue and name not in self._giving_up:
                later = asyncio.get_running_loop().call_later
                self._giving_up[name] = later(PATIENCE_SECONDS, self._give_up, name)

    def _give_up(self, name: str) -> None:
        if timer := self._giving_up.pop(name, None):
            timer.cancel()
        queue = self._queues[name]
        while queue:
            self.skip("interrupted" if queue.pop().failures else "no_drafter")

    def _ended(self, key: object, walk: Walk | None) -> None:
        if walk is None:
            return self.skip("interrupted")
        pair, metrics = self.pairs[key], self._metrics
        labels, tokens = (self.target.model, pair.watch.tail.name), pair.replay.findings.tokens
        metrics.answers.labels(*labels).inc()
        metrics.tokens.labels(*labels).inc(walk.position - 1)
        metrics.right.labels(*labels).inc(walk.right)
        if pair.forecast.is_due(tokens) and (profile := self.profile(pair)):
            pair.forecast.renew(profile, self.pace.streams, tokens)

    def _pair(self, watch: TailReplica) -> PairSpec | str:
        """How this tail would draft for the target, or why it would not."""
        engine, ours = watch.engine, self.tokens.watch
        if watch.tail.lend == "off":
            return "lend is off"
        if engine is None:
            return watch.problem or ""
        if ours.vocabulary is None:
            return f"replaying needs the target's vocabulary: {ours.problem}"
        compressor = self._manager.compressor(self.target.model)
        fingerprint = engine.facts.fingerprint
        if fingerprint == self.tokens.fingerprint:
            return sharing(watch, engine, compressor, ours.vocabulary)
        return translating(watch, engine, compressor, ours.vocabulary)

    async def _tokenize(self) -> None:
        while True:
            tap = await self._heard.get()
            try:
                await self._read(tap)
            finally:
                self._taps -= 1
                del tap  # its text must not stay until the next one comes
            await asyncio.sleep(0)

    async def _read(self, tap: Tap) -> None:
        if tap.skip:
            return self.skip(tap.skip.reason)
        try:
            question = await self._helper.parse(partial(parse_question, tap.route), tap.request)
            await self.add(question, tap.read(), tap.timing)
        except Skip as skip:
            self.skip(skip.reason)
        except Exception as error:  # its text may quote the prompt
            logger.error("reading an answer to replay broke: %s", type(error).__name__)
            self.skip("unreadable")


def _stop(pair: Pair) -> asyncio.Task[None] | None:
    pair.replay.use(None)
    if task := pair.forecast.task:
        task.cancel()
    return task
