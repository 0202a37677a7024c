"""One shadowed model: its sampled answers, on their way to each of its candidate tails."""

import asyncio
import logging
from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from spectre.gateway.failures import tasks
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.runtime.pair import PairSpec, pair_spec
from spectre.gateway.runtime.tail_replica import TailReplica
from spectre.gateway.runtime.target_replica import Target
from spectre.gateway.shadow import baseline
from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.forecast import LEAST_TOKENS, Forecast, Profiles
from spectre.gateway.shadow.groups import Group, Tally
from spectre.gateway.shadow.limits import MAX_BYTES, Reason, Skip
from spectre.gateway.shadow.measures import ReplayStats, TargetTimes, baseline_of
from spectre.gateway.shadow.parser_process import ParserProcess
from spectre.gateway.shadow.prompt import ROUTES, Prompt, parse_prompt
from spectre.gateway.shadow.replay import Replay, ReplayedAnswer
from spectre.gateway.shadow.tap import Tap, Timing
from spectre.gateway.shadow.tokens import Sample, TargetTokens, TokenizerSource
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.vocabulary.loader import LOADING

logger = logging.getLogger(__name__)

MAX_TAPS = 32  # answers that are being listened to, or wait to be tokenized
MAX_QUEUED = 32  # for each drafter
FAILED_TAIL_SECONDS = 10.0  # for which answers wait for a drafter that has failed


@dataclass
class Candidate:
    """A tail replica that is tried as the model's drafter."""

    replica: TailReplica
    replay: Replay
    forecast: Forecast
    models: object = None  # what the two engines served while the stats were gathered


class ShadowedModel:
    def __init__(
        self,
        target: Target,
        source: TokenizerSource,
        manager: SpeculationManager,
        times: TargetTimes,
        simulating: asyncio.Lock | None = None,
    ) -> None:
        """Without `simulating` it predicts nothing by itself."""
        self.target = target
        self.times = times
        self.candidates: dict[object, Candidate] = {}  # by the tail's identity
        self.skipped = Counter[Reason]()
        self._parser = ParserProcess()
        self.tokens = TargetTokens(source, manager.session, self._parser, self.refresh)
        self._manager = manager
        self._simulating = simulating
        self._queues: dict[str, deque[Sample]] = {}  # by the drafter's name
        self._usable: set[str] = set()  # drafters with a replica that takes new answers
        self._giving_up: dict[str, asyncio.TimerHandle] = {}  # on those that have failed
        self._taps = 0
        self._finished_taps = asyncio.Queue[Tap]()
        self._task = tasks.keep_running(self._tokenize, "shadow reader")
        self._warned: str | None = None
        self.configure(target, source)

    def configure(self, target: Target, source: TokenizerSource) -> None:
        """Candidates that stay keep what was learned about them."""
        before, self.candidates = self.candidates, {}
        self.target = target
        self.tokens.configure(source)
        for tail in target.tails:
            self._queues.setdefault(tail.name, deque())
        for replica in self._manager.tail_replicas(target):
            key = replica.config.identity, target.compression
            kept = before.pop(key, None)
            self.candidates[key] = kept or self._new_candidate(key, replica)
        for candidate in before.values():
            self._stop(candidate)
        self.refresh()
        self._queues = {tail.name: self._queues[tail.name] for tail in target.tails}

    def refresh(self) -> None:
        """Start or stop each replay, after a change in the config, the vocabulary or a tail."""
        specs = [(each, self._spec(each.replica)) for each in self.candidates.values()]
        self._usable = {
            candidate.replica.name
            for candidate, spec in specs
            if isinstance(spec, PairSpec) and candidate.replica.config.lend == "on"
        }
        for candidate, spec in specs:  # first, since their answers go back to the queues
            if not isinstance(spec, PairSpec):
                self._use(candidate, None)
        for candidate, spec in sorted(specs, key=lambda each: each[0].replay.stats.total.answers):
            if isinstance(spec, PairSpec):
                self._use(candidate, spec)
        self._review_queues()
        problem = self.tokens.loader.problem
        if problem not in (None, LOADING, self._warned):
            self._warned = problem
            logger.warning("cannot shadow %s yet: %s", self.target.model, problem)

    def close(self) -> None:
        """Stop everything. The speculation manager awaits the tasks when it closes."""
        candidates, self.candidates = list(self.candidates.values()), {}
        self._queues.clear()
        self._usable.clear()
        for timer in self._giving_up.values():
            timer.cancel()
        for candidate in candidates:
            self._stop(candidate)
        self._manager.stop(self._task)
        self._manager.stop(self.tokens.loader.task)
        self._manager.await_at_close(tasks.spawn(self._parser.aclose(), "shadow helper"))

    @property
    def pending(self) -> bool:
        """Whether any answer has yet to be replayed, or given up."""
        return any(self._queues.values()) or any(p.replay.answers for p in self.candidates.values())

    @property
    def backlog(self) -> list[int]:
        """The answers that wait for each usable drafter."""
        return [len(self._queues[name]) for name in self._usable]

    def tap(self, route: str, request: bytes) -> Tap | None:
        """A tap for a sampled request, or None if it is skipped. Its `on_end` has to follow."""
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
            return Tap(route, request, self._finished_taps.put_nowait)
        return None

    async def add(self, prompt: Prompt, answer: Answer, timing: Timing | None = None) -> None:
        """Tokenize an answer and queue it for each usable drafter. Raises Skip."""
        usable = self._usable  # the answer waits for one that fails meanwhile
        sample, tokens = await self.tokens.sample(prompt, answer)
        sample = replace(sample, baseline=self._measure(sample, tokens, answer, timing))
        queues = [self._queues[name] for name in (usable | self._usable) & self._queues.keys()]
        if not (free := [queue for queue in queues if len(queue) < MAX_QUEUED]):
            raise Skip("backlog" if queues else "no_drafter")
        for queue in free:
            queue.append(sample)
        self.refresh()

    def _measure(
        self, sample: Sample, tokens: int, answer: Answer, timing: Timing | None
    ) -> baseline.Baseline | None:
        """Time the answer's steps. Returns its own acceptance length, if it has one that shows."""
        local = self.tokens.local_speculation
        streamed = timing is not None and timing.first_token is not None
        timed = tokens * answer.timed_share(streamed=streamed)
        if not streamed and answer.tokens:
            timed = answer.tokens
        own: baseline.Baseline | None = None
        length: float | None = 1.0
        if local:
            # The tokens of a tool call are not timed, and their share is only estimated.
            stepwise = self.tokens.settings.get("stream_interval") in (None, 1) and not answer.calls
            own = baseline.of_answer(local, answer, timing if stepwise else None, timed)
            length = own.length if own else local.acceptance_length
        self.times.expect(local)
        if timing and length:
            self.times.observe(timing, len(sample.prompt), round(timed / length))
        return own

    def skip(self, reason: Reason) -> None:
        self.skipped[reason] += 1
        self._manager.metrics.shadow_skipped.labels(self.target.model, reason).inc()

    def problem(self, candidate: Candidate) -> str | None:
        spec = self._spec(candidate.replica)
        if isinstance(spec, str):
            return spec
        return "lend is drain" if candidate.replica.config.lend == "drain" else None

    def profiles(self, candidate: Candidate) -> Profiles:
        """Of all answers, then of each group that has enough of them."""
        stats = candidate.replay.stats
        tallies: dict[Group | None, Tally] = {None: stats.total}
        for group, tally in stats.groups.tallies().items():
            if tally.tokens >= LEAST_TOKENS:
                tallies[group] = tally
        profiles = ((group, self._profile(candidate, tally)) for group, tally in tallies.items())
        return {group: profile for group, profile in profiles if profile}

    def _profile(self, candidate: Candidate, tally: Tally) -> Profile | None:
        local, lookup = self.tokens.local_speculation, self.target.settings.lookup
        profile = candidate.replay.stats.profile(tally, self.times, local, lookup)
        names = {"target": self.target.model, "tail": candidate.replica.name}
        return profile and msgspec.structs.replace(profile, **names)

    def status(self) -> list[dict[str, Any]]:
        return [self._describe(candidate) for candidate in self.candidates.values()]

    def _describe(self, candidate: Candidate) -> dict[str, Any]:
        stats = candidate.replay.stats
        engine, local = candidate.replica.engine, self.tokens.local_speculation

        def figures(group: Group | None, tally: Tally) -> dict[str, Any]:
            own = baseline_of(tally, local)
            return {
                "answers": tally.answers,
                "tokens": tally.tokens,
                "acceptance": tally.acceptance and round(tally.acceptance, 3),
                "local_acceptance_length": own and round(own.length, 2),
                "local_basis": own and own.basis,
                "predicted_speed_up": candidate.forecast.speed_ups.get(group),
            }

        return {
            "name": candidate.replica.name,
            "url": candidate.replica.url,
            "problem": self.problem(candidate),
            "hazards": list(engine.facts.hazards) if engine else [],
            **candidate.replica.queue.status(),
            **figures(None, stats.total),
            "groups": [
                group._asdict() | figures(group, tally)
                for group, tally in stats.groups.tallies().items()
            ],
            "streams": candidate.forecast.streams,
            "profile": msgspec.to_builtins(self._profile(candidate, stats.total), str_keys=True),
        }

    def _new_candidate(self, key: object, replica: TailReplica) -> Candidate:
        queue = self._queues[replica.name]
        replay = Replay(queue, self.times, self._manager.metrics, partial(self._ended, key))
        return Candidate(replica, replay, Forecast(self._simulating))

    def _use(self, candidate: Candidate, spec: PairSpec | None) -> None:
        if spec:
            models = (self.tokens.served, spec.engine.facts.fingerprint, spec.engine.facts.model)
            if models != candidate.models:
                self._stop(candidate)
                candidate.models = models
                candidate.replay.stats = ReplayStats()
                candidate.forecast = Forecast(self._simulating)
        candidate.replay.use(spec)

    def _stop(self, candidate: Candidate) -> None:
        candidate.replay.use(None)
        if candidate.forecast.task:
            self._manager.stop(candidate.forecast.task)

    def _review_queues(self) -> None:
        """Answers wait a while for a tail that has failed, and not at all for any other."""
        lent = {tail.name for tail in self.target.tails if tail.lend == "on"}
        for name, queue in self._queues.items():
            if name in self._usable:
                if timer := self._giving_up.pop(name, None):
                    timer.cancel()
            elif name not in lent or self.tokens.loader.vocabulary is None:
                self._give_up(name)
            elif queue and name not in self._giving_up:
                later = asyncio.get_running_loop().call_later
                self._giving_up[name] = later(FAILED_TAIL_SECONDS, self._give_up, name)

    def _give_up(self, name: str) -> None:
        if timer := self._giving_up.pop(name, None):
            timer.cancel()
        queue = self._queues[name]
        while queue:
            self.skip("interrupted" if queue.pop().failures else "no_drafter")

    def _ended(self, key: object, answer: ReplayedAnswer | None) -> None:
        if answer is None:
            return self.skip("interrupted")
        candidate = self.candidates[key]
        metrics = self._manager.metrics
        labels = self.target.model, candidate.replica.name
        tokens = candidate.replay.stats.total.tokens
        metrics.shadow_answers.labels(*labels).inc()
        metrics.shadow_tokens.labels(*labels).inc(answer.position - 1)
        metrics.shadow_accepted.labels(*labels).inc(answer.accepted)
        if candidate.forecast.is_due(tokens) and (profiles := self.profiles(candidate)):
            candidate.forecast.renew(profiles, self.times.streams, tokens)

    def _spec(self, replica: TailReplica) -> PairSpec | str:
        compressor = self._manager.compressor(self.target.model)
        tokens = self.tokens
        return pair_spec(replica, compressor, tokens.fingerprint, tokens.loader, replaying=True)

    async def _tokenize(self) -> None:
        while True:
            tap = await self._finished_taps.get()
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
            prompt = await self._parser.parse(partial(parse_prompt, tap.route), tap.request)
            await self.add(prompt, tap.read(), tap.timing)
        except Skip as skip:
            self.skip(skip.reason)
        except Exception as error:  # its text may quote the prompt
            logger.error("reading an answer to replay broke: %s", type(error).__name__)
            self.skip("unreadable")
