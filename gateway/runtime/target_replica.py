"""Keeps one target replica supplied with drafts: holds its link open, and says what is wrong."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Compression, EngineKind
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.engines.probe import probe_target
from spectre.gateway.failures import causes, tasks
from spectre.gateway.runtime.link import LinkError, connect
from spectre.gateway.runtime.link_metrics import LinkMeter
from spectre.gateway.runtime.metrics import MODES, DraftMetrics
from spectre.gateway.runtime.pair import PairSpec, pair_spec, path_reason
from spectre.gateway.runtime.prompt_store import PromptStore
from spectre.gateway.runtime.request_hints import TaggedRequests
from spectre.gateway.runtime.session import LinkSession
from spectre.gateway.runtime.tail_replica import Tail, TailReplica
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.profiling import measured_profile
from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.load import load_vocabulary
from spectre.gateway.vocabulary.loader import LOADING, VocabularyLoader

logger = logging.getLogger(__name__)

FIRST_RETRY, LAST_RETRY = 0.1, 2.0  # seconds


@dataclass(frozen=True)
class Target:
    """One replica of a model that gets drafts, or is in shadow mode."""

    model: str
    endpoint: Endpoint
    tails: tuple[Tail, ...]
    settings: Settings
    compression: Compression
    tokenizer: str | None = None
    paused: bool = False
    shadow: bool = False  # its tails are probed and lent, but it gets no link and no tags
    engine: EngineKind = "auto"


class TargetReplica:
    def __init__(
        self,
        target: Target,
        compressor: Compressor,
        session: aiohttp.ClientSession,
        metrics: DraftMetrics,
        prompts: PromptStore,
        requests: TaggedRequests,
        drafting_changed: Callable[[], None],
        is_router: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`is_router` is asked of a server that takes no link. If it is one, `task` ends."""
        self.target = target
        self._requests = requests
        self._drafting_changed = drafting_changed
        self._is_router = is_router
        self.drafting = False  # a tail can draft for it, or lookup where it has none
        self._compressor = compressor
        self._session = session
        self._prompts = prompts
        self._planner = Planner(target.settings)  # outlives links and reloads
        self._metrics = metrics
        self.meter = LinkMeter(target.model, metrics, self._planner.step, self._mode)
        self._drafters: list[TailReplica] = []
        self._link_session: LinkSession | None = None
        self._fingerprint: str | None = None
        self._vocabulary: VocabularyLoader | None = None
        self._link_error: LinkError | None = None
        self._untranslatable: set[TailReplica] = set()  # that have been warned of
        for gauge in (metrics.links, metrics.sequences):
            gauge.labels(target.model)
        for mode in MODES:
            metrics.mode.labels(target.model, mode)
        self.task = tasks.keep_running(self._run, "link")

    def configure(
        self, target: Target, drafters: list[TailReplica], compressor: Compressor
    ) -> None:
        before, self.target = self.target, target
        self._drafters = drafters
        self._compressor = compressor
        self._untranslatable &= set(drafters)
        self._planner.configure(target.settings, {tail.endpoint.url for tail in target.tails})
        if self._link_session and target.tokenizer != before.tokenizer:
            self._load_vocabulary()
        self.refresh()

    def refresh(self) -> None:
        """Pair the link with the tails that can draft for it, after any change in either."""
        if self._link_session is None:
            return
        specs = []
        for drafter in self._drafters:
            spec = self._pair(drafter)
            if isinstance(spec, PairSpec):
                specs.append(spec)
                self._untranslatable.discard(drafter)
            elif drafter.engine and drafter.config.lend != "off" and not spec.endswith(LOADING):
                if drafter not in self._untranslatable:
                    self._warn(f"drafter {drafter.name}: {spec}")
                self._untranslatable.add(drafter)
        self._link_session.use([] if self.target.paused else specs)
        self._set_drafting(bool(specs) or self._lookup_alone())

    def _set_drafting(self, drafting: bool) -> None:
        if drafting != self.drafting:
            self.drafting = drafting
            self._drafting_changed()

    def _mode(self) -> str:
        return self._planner.plan.mode if self.drafting and not self.target.paused else "off"

    def _lookup_alone(self) -> bool:
        return not self._drafters and self._planner.looks_up

    def status(self) -> dict[str, Any]:
        planner = self._planner
        problem = self._problem()
        session = self._link_session
        return {
            "linked": session is not None,
            "drafting": problem is None,
            "problem": problem,
            "mode": planner.plan.mode if problem is None else "off",
            "sequences": session.sequences if session else 0,
            "without_drafts": dict(session.without_drafts()) if session else {},
            "drafters": [self._describe(drafter) for drafter in self._drafters],
            "estimates": {
                "acceptance": round(planner.usual_acceptance, 3),
                "draft_length": planner.plan.length,
            },
        }

    def _describe(self, drafter: TailReplica) -> dict[str, object]:
        spec = self._pair(drafter)
        facts = drafter.engine.facts if drafter.engine else None
        return {
            "name": drafter.name,
            "url": drafter.url,
            "problem": spec if isinstance(spec, str) else None,
            "engine": facts.kind if facts else None,
            "plugin": bool(facts and facts.plugin),
            "path": spec.path if isinstance(spec, PairSpec) else None,
            "path_reason": path_reason(spec) if isinstance(spec, PairSpec) else None,
            "hazards": list(facts.hazards) if facts else [],
            "lend": drafter.config.lend,
            "max_slowdown": drafter.config.limits.max_slowdown,
            **drafter.queue.status(),
            "profile": self._profile(drafter),
        }

    def _profile(self, drafter: TailReplica) -> object:
        if (profile := measured_profile(self._planner, drafter.url)) is None:
            return None
        slots = drafter.engine and drafter.engine.facts.slots
        seats = drafter.queue.scheduler.room(self._link_session)[0] if slots else None
        names = {"target": self.target.model, "tail": drafter.name}
        profile = msgspec.structs.replace(profile, seats=seats, **names)
        return msgspec.to_builtins(profile, str_keys=True)

    async def _run(self) -> None:
        try:
            await self._keep_linked()
        finally:
            if self._vocabulary:  # it ended with its link, but may have a child to reap
                await asyncio.wait([self._vocabulary.task])

    async def _keep_linked(self) -> None:
        delay = FIRST_RETRY
        while True:
            started = asyncio.get_running_loop().time()
            try:
                return await self._link_unless_router()
            except LinkError as error:
                self._metrics.link_failures.labels(self.target.model, error.code).inc()
                if self._link_error is None or self._link_error.code != error.code:
                    self._warn(str(error))
                self._link_error = error
            except Exception as error:
                tasks.report("link", error)
                self._link_error = LinkError("protocol", causes.describe(error))
            lasted = asyncio.get_running_loop().time() - started
            delay = FIRST_RETRY if lasted > LAST_RETRY else min(2 * delay, LAST_RETRY)
            await asyncio.sleep(delay)

    async def _link_unless_router(self) -> None:
        """Returns only for a router: a link ends in an exception."""
        try:
            await self._serve_link()
        except LinkError as error:
            if not (error.code == "no_plugin" and self._is_router and await self._is_router()):
                raise

    async def _serve_link(self) -> None:
        model = self.target.model
        async with connect(self._session, self.target.endpoint, self._requests.gateway) as link:
            logger.info("linked to %s at %s", model, self.target.endpoint.url)
            self._fingerprint = link.hello.fingerprint
            self._link_error = None
            self.meter.begin_link()
            self._link_session = LinkSession(
                self.meter,
                link,
                self._planner,
                self._metrics,
                self._requests,
                self._prompts,
                self._own_vocabulary,
            )
            self._metrics.links.labels(model).inc()
            try:
                self._load_vocabulary()
                self.refresh()
                await self._link_session.run()
            finally:
                self._metrics.links.labels(model).dec()
                self._link_session = None
                self._set_drafting(False)
                if self._vocabulary:
                    self._vocabulary.task.cancel()

    def _load_vocabulary(self) -> None:
        """Load it for each link anew: the engine may have come back with another model."""

        async def load() -> Vocabulary:
            engine = await probe_target(self._session, self.target.endpoint, self.target.model)
            return await load_vocabulary(self.target.tokenizer, engine)

        if self._vocabulary:
            self._vocabulary.task.cancel()
        self._vocabulary = VocabularyLoader(load, self.refresh)

    def _own_vocabulary(self) -> Vocabulary | None:
        return self._vocabulary.vocabulary if self._vocabulary else None

    def _pair(self, drafter: TailReplica) -> PairSpec | str:
        return pair_spec(drafter, self._compressor, self._fingerprint, self._vocabulary)

    def _problem(self) -> str | None:
        if self.target.paused:
            return "speculate is 0"
        if self._link_session is None:
            return str(self._link_error or "the link is not open yet")
        specs = {drafter: self._pair(drafter) for drafter in self._drafters}
        if any(isinstance(spec, PairSpec) for spec in specs.values()):
            return None
        if not specs:
            return None if self._lookup_alone() else "it has no drafter"
        return "; ".join(f"drafter {drafter.name}: {why}" for drafter, why in specs.items())

    def _warn(self, problem: str) -> None:
        target = self.target
        logger.warning("no drafts for %s at %s: %s", target.model, target.endpoint.url, problem)
