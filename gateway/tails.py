"""Whether a tail can draft: probed at the start, after any failure, and now and then."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from .drafters import sglang
from .drafters.base import Drafter, DrafterError, EngineFacts
from .drafters.compressed import Compressed
from .endpoint import Endpoint

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
RECHECK_SECONDS = 5.0  # a tail can restart with another model between two draft calls


@dataclass(frozen=True)
class Tail:
    """One replica of a drafter."""

    name: str
    endpoint: Endpoint


class TailWatch:
    def __init__(
        self, tail: Tail, session: aiohttp.ClientSession, changed: Callable[[], None]
    ) -> None:
        self.tail = tail
        self.facts: EngineFacts | None = None  # None while it cannot draft
        self.problem: str | None = "not probed yet"
        self._session, self._changed = session, changed
        self._failed = asyncio.Event()
        self._warned = False
        self.task = asyncio.create_task(self._watch())

    def drafter(self, facts: EngineFacts) -> Drafter:
        engine = sglang.SglangDrafter(self._session, self.tail.endpoint, facts)
        return Compressed(engine, facts.window)

    def failed(self, error: Exception) -> None:
        """No draft call is made until a probe succeeds again."""
        if not self._warned:
            logger.warning("drafter %s at %s cannot draft: %s", *self._names(), error)
        self.facts, self.problem, self._warned = None, str(error), True
        self._failed.set()
        self._changed()

    def succeeded(self) -> None:
        if self._warned:
            logger.info("drafter %s at %s is drafting again", *self._names())
        self._warned = False

    async def _watch(self) -> None:
        endpoint = self.tail.endpoint
        while True:
            try:
                if self.facts:
                    fingerprint = await sglang.probe_fingerprint(self._session, endpoint)
                if not self.facts or fingerprint != self.facts.fingerprint:
                    self.facts = await sglang.probe_engine(self._session, endpoint)
                    self.problem = None
                    self._failed.clear()
                    self._changed()
            except DrafterError as error:
                self.failed(error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._failed.wait(), RECHECK_SECONDS)
                await asyncio.sleep(RETRY_SECONDS)

    def _names(self) -> tuple[str, str]:
        return self.tail.name, self.tail.endpoint.url
