"""Tracks whether a tail can draft, by probes: at the start, after a failure, and periodically."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import EngineKind, Lend, Model
from spectre.gateway.drafters.chunked_prefill import PrefillStats
from spectre.gateway.engines.base import DrafterError, Engine
from spectre.gateway.engines.probe import probe
from spectre.gateway.engines.vocab_size import UNKNOWN_EMBEDDING
from spectre.gateway.failures import causes, tasks
from spectre.gateway.runtime.tail_queue import TailQueue
from spectre.gateway.speculation.lending.breaker import Breaker
from spectre.gateway.speculation.lending.scheduler import LendingLimits
from spectre.gateway.vocabulary.load import load_vocabulary
from spectre.gateway.vocabulary.loader import VocabularyLoader

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 5.0  # a tail can restart with another model between two draft calls
# A passing 400 or 404 reads as a fact. So a whole probe is made again after 1, 2, 4, ... rechecks.
MAX_RECHECKS = 128
NOT_PROBED = "not probed yet"


@dataclass(frozen=True)
class Tail:
    """One replica of a drafter."""

    name: str
    endpoint: Endpoint
    engine: EngineKind = "auto"
    tokenizer: str | None = None
    window: int | None = None
    lend: Lend = "on"
    limits: LendingLimits = LendingLimits()  # noqa: RUF009 (it is frozen)

    @classmethod
    def of(cls, name: str, model: Model, endpoint: Endpoint) -> "Tail":
        limits = LendingLimits(model.max_slowdown, model.draft_steps)
        return cls(name, endpoint, model.engine, model.tokenizer, model.window, model.lend, limits)

    @property
    def identity(self) -> tuple[object, ...]:
        """A change in anything else needs no new probe."""
        return self.name, self.endpoint, self.engine, self.tokenizer, self.window


class TailReplica:
    def __init__(
        self,
        config: Tail,
        queue: TailQueue,
        session: aiohttp.ClientSession,
        changed: Callable[[], None],
    ) -> None:
        self.config, self.queue = config, queue
        self.engine: Engine | None = None  # None while it cannot draft
        self.problem: str | None = NOT_PROBED
        self.breaker = Breaker()
        self.prefill = PrefillStats(None)
        self._session, self._changed = session, changed
        self._vocabulary: VocabularyLoader | None = None
        self._failed = asyncio.Event()
        self._warned = False
        self._rechecks = 0  # since the engine was found
        self.task = tasks.keep_running(self._monitor, "tail probe")

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def url(self) -> str:
        return self.config.endpoint.url

    def vocabulary(self, engine: Engine) -> VocabularyLoader:
        """Starts to load the tail's vocabulary when it is first needed."""
        if self._vocabulary is None:
            load = partial(load_vocabulary, self.config.tokenizer, engine)
            self._vocabulary = VocabularyLoader(load, self._changed)
        return self._vocabulary

    def failed(self, error: Exception) -> None:
        """Stops draft calls until a probe succeeds again."""
        if not self._warned:
            logger.warning("drafter %s at %s cannot draft: %s", self.name, self.url, error)
        self._warned = True
        self.breaker.failed(time.monotonic())
        self._failed.set()
        self._use(None, str(error))

    def gave_up(self, seconds: float) -> None:
        if self.engine and self.breaker.gave_up(seconds):
            self.failed(DrafterError("it answers no draft call in time"))

    def succeeded(self) -> None:
        before = self.breaker.state
        self.breaker.answered(time.monotonic())
        if self._warned and self.breaker.state == "closed":
            logger.info("drafter %s at %s is drafting again", self.name, self.url)
            self._warned = False
        if self.breaker.state != before:
            self._changed()

    async def _monitor(self) -> None:
        try:
            while True:
                await self._check()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RECHECK_SECONDS):  # wait_for can lose a cancellation
                        await self._failed.wait()
                    await asyncio.sleep(self.breaker.pause)
        except Exception as error:  # it starts over, and probes the tail anew
            self.failed(DrafterError(causes.describe(error)))
            raise
        finally:
            if loader := self._vocabulary:
                self._forget_vocabulary()
                await asyncio.wait([loader.task])  # it may have a child to reap

    async def _check(self) -> None:
        try:
            if self.engine and await self.engine.unchanged() and await self._confirmed():
                return
            engine = await self._probe()
        except DrafterError as error:
            return self.failed(error)
        if self.config.window:
            engine.facts = replace(engine.facts, window=self.config.window)
        self._failed.clear()
        self._rechecks = 0
        self.breaker.probed(time.monotonic())
        facts = engine.facts
        self.prefill = PrefillStats(facts.cache_tokens, facts.cache_step, facts.ranks)
        self.queue.set_engine(engine)
        self._use(engine, None)

    async def _confirmed(self) -> bool:
        engine = self.engine
        self._rechecks += 1
        if not engine or (self._rechecks.bit_count() > 1 and self._rechecks % MAX_RECHECKS):
            return True
        try:
            again = await self._probe()
        except DrafterError:
            return True
        return _deduced(again) == _deduced(engine)

    async def _probe(self) -> Engine:
        return await probe(self._session, self.config.endpoint, self.config.engine, self.name)

    def _use(self, engine: Engine | None, problem: str | None) -> None:
        self.engine, self.problem = engine, problem
        self._forget_vocabulary()
        self._changed()

    def _forget_vocabulary(self) -> None:
        if self._vocabulary:
            self._vocabulary.task.cancel()
        self._vocabulary = None


def _deduced(engine: Engine) -> tuple[object, ...]:
    """The facts that a probe takes from refusals."""
    facts = engine.facts
    unknown = UNKNOWN_EMBEDDING in facts.hazards
    return type(engine), facts.vocab_size, facts.unembedded_ids, facts.ranks, unknown
