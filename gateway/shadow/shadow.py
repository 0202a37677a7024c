"""One shadowed model: its sampled answers, on their way to each of its candidate tails."""

import asyncio
import contextlib
import logging
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from ..accelerator import Accelerator, Shadowed
from ..loan import Pairing, translating
from ..speculation.profile import Profile
from ..tails import TailWatch
from ..vocabulary_watch import LOADING
from .exchange import MAX_BYTES, Answer, Question, Reason, Skip, read_question
from .forecast import Forecast
from .measures import Findings, TargetPace
from .metrics import ShadowMetrics
from .replay import Replay, Walk
from .tap import Tap, Timing
from .tokens import Sample, Source, TargetTokens

logger = logging.getLogger(__name__)

ROUTES = ("/v1/chat/completions", "/v1/completions", "/generate")
MAX_TAPS = 32  # answers that are being listened to, or wait to be tokenized
MAX_QUEUED = 32  # for each drafter


@dataclass
class Pair:
    watch: TailWatch
    replay: Replay
    forecast: Forecast
    models: object = None  # what the two engines served while the findings were made


class Shadow:
    def __init__(
        self,
        target: Shadowed,
        source: Source,
        accelerator: Accelerator,
        metrics: ShadowMetrics,
        pace: TargetPace,
        simulating: asyncio.Lock | None = None,
    ) -> None:
        """Without `simulating` it predicts nothing by itself."""
        self.target, self.pace = target, pace
        self.pairs: dict[object, Pair] = {}  # by the tail's identity
        self.skipped = Counter[Reason]()
        self.tokens = TargetTokens(source, accelerator.session, self.refresh)
        self._accelerator, self._metrics, self._simulating = accelerator, metrics, simulating
        self._queues: dict[str, deque[Sample]] = {}  # by the drafter's name
        self._usable: set[str] = set()  # drafters with a replica that takes new answers
        self._taps = 0
        self._heard = asyncio.Queue[Tap]()
        self._task = asyncio.create_task(self._tokenize())
        self._warned: str | None = None
        self.configure(target, source)

    def configure(self, target: Shadowed, source: Source) -> None:
        """Pairs that stay keep what was learned about them."""
        before, self.pairs, self.target = self.pairs, {}, target
        self.tokens.configure(source)
        self._queues = {t.name: self._queues.get(t.name, deque()) for t in target.tails}
        for watch in self._accelerator.watches(target):
            key = watch.tail.identity, target.compression
            self.pairs[key] = before.pop(key) if key in before else self._new_pair(key, watch)
        for pair in before.values():
            _stop(pair)
        self.refresh()

    def refresh(self) -> None:
        """After any change in the config, the target's vocabulary or a tail."""
        pairings = [(pair, self._pair(pair.watch)) for pair in self.pairs.values()]
        self._usable = {
            pair.watch.tail.name
            for pair, pairing in pairings
            if isinstance(pairing, Pairing) and pair.watch.tail.lend == "on"
        }
        for name in self._queues.keys() - self._usable:  # no text waits for a tail that is gone
            self.skip("no_drafter", len(self._queues[name]))
            self._queues[name].clear()
        for pair, pairing in sorted(pairings, key=lambda each: each[0].replay.findings.answers):
            self._use(pair, pairing if isinstance(pairing, Pairing) else None)
        problem = self.tokens.watch.problem
        if problem not in (None, LOADING, self._warned):
            self._warned = problem
            logger.warning("cannot shadow %s yet: %s", self.target.model, problem)

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that it has cancelled."""
        pairs, self.pairs = list(self.pairs.values()), {}
        self._queues.clear()
        self._usable.clear()
        tasks = [self._task, self.tokens.watch.task, *filter(None, map(_stop, pairs))]
        for task in tasks:
            task.cancel()
        return tasks

    @property
    def backlog(self) -> list[int]:
        """The answers that wait for each usable drafter."""
        return [len(self._queues[name]) for name in self._usable]

    def tap(self, route: str, request: bytes) -> Tap | None:
        """For a request that was sampled. Whatever happens, the tap's `end` has to follow."""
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
            return Tap(request, self._heard.put_nowait)
        return None

    async def add(self, question: Question, answer: Answer, timing: Timing | None = None) -> None:
        """Raises Skip."""
        sample, tokens = await self.tokens.sample(question, answer)
        if timing:
            self.pace.observe(timing, len(sample.prompt), tokens)
        queues = [self._queues[name] for name in self._usable]
        if not (free := [queue for queue in queues if len(queue) < MAX_QUEUED]):
            raise Skip("backlog" if queues else "no_drafter")
        for queue in free:
            queue.append(sample)
        self.refresh()

    def skip(self, reason: Reason, count: int = 1) -> None:
        if count:
            self.skipped[reason] += count
            self._metrics.skipped.labels(self.target.model, reason).inc(count)

    def problem(self, pair: Pair) -> str | None:
        pairing = self._pair(pair.watch)
        if isinstance(pairing, str):
            return pairing
        return "lend is drain" if pair.watch.tail.lend == "drain" else None

    def profile(self, pair: Pair) -> Profile | None:
        target, lookup = self.target, self.target.settings.lookup
        return pair.replay.findings.profile(target.model, pair.watch.tail.name, self.pace, lookup)

    def status(self) -> list[dict[str, Any]]:
        return [self._describe(pair) for pair in self.pairs.values()]

    def _describe(self, pair: Pair) -> dict[str, Any]:
        findings = pair.replay.findings
        return {
            "name": pair.watch.tail.name,
            "url": pair.watch.tail.endpoint.url,
            "problem": self.problem(pair),
            "answers": findings.answers,
            "tokens": findings.tokens,
            "acceptance": findings.acceptance and round(findings.acceptance, 3),
            "predicted_speed_up": pair.forecast.speed_up,
            "streams": pair.forecast.streams,
            "profile": msgspec.to_builtins(self.profile(pair), str_keys=True),
        }

    def _new_pair(self, key: object, watch: TailWatch) -> Pair:
        queue, ended = self._queues[watch.tail.name], partial(self._ended, key)
        replay = Replay(queue, self.pace, self._accelerator.metrics, ended)
        return Pair(watch, replay, Forecast(self._simulating))

    def _use(self, pair: Pair, pairing: Pairing | None) -> None:
        if pairing:
            models = (
                self.tokens.served,
                pairing.engine.facts.fingerprint,
                pairing.engine.facts.model,
            )
            if models != pair.models:
                _stop(pair)
                pair.models, pair.replay.findings = models, Findings()
                pair.forecast = Forecast(self._simulating)
        pair.replay.use(pairing)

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

    def _pair(self, watch: TailWatch) -> Pairing | str:
        """How this tail would draft for the target, or why it would not."""
        engine, ours = watch.engine, self.tokens.watch
        if watch.tail.lend == "off":
            return "lend is off"
        if engine is None:
            return watch.problem or ""
        if ours.vocabulary is None:
            return f"replaying needs the target's vocabulary: {ours.problem}"
        compressor = self._accelerator.compressor(self.target.model)
        fingerprint = engine.facts.fingerprint
        if fingerprint == self.tokens.fingerprint:
            return Pairing(watch, engine, compressor, ours.vocabulary)
        return translating(watch, engine, compressor, ours.vocabulary)

    async def _tokenize(self) -> None:
        while True:
            await self._read(await self._heard.get())
            self._taps -= 1

    async def _read(self, tap: Tap) -> None:
        if tap.skip:
            return self.skip(tap.skip.reason)
        body = None
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            body = msgspec.json.decode(tap.request)
        try:
            await self.add(read_question(body), tap.read(), tap.timing)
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
