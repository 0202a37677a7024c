"""All that the proxy knows of speculation: a tag for a request, and a status for a replica."""

import asyncio
import itertools
import secrets
from collections.abc import Iterable

import aiohttp
from prometheus_client import CollectorRegistry

from .draft_metrics import DraftMetrics
from .feeder import Feeder, Target
from .tails import Tail, TailWatch

__all__ = ["Accelerator", "Tail", "Target"]

KEEP_ALIVE_SECONDS = 3  # under SGLang's 5, so that the engine never closes a connection first


class Accelerator:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        self._metrics = DraftMetrics(registry)
        # No limit on connections: the core has at most one call in flight for each sequence.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
        self._session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar()
        )
        self._feeders: dict[tuple[str, str], Feeder] = {}
        self._watches: dict[Tail, TailWatch] = {}
        self._requests = itertools.count(1)

    def configure(self, targets: Iterable[Target]) -> None:
        """Replicas that stay keep their links, and what was learned about them."""
        wanted = {(target.model, target.endpoint.url): target for target in targets}
        tails = {tail for target in wanted.values() for tail in target.tails}
        for tail in tails - self._watches.keys():
            self._watches[tail] = TailWatch(tail, self._session, self._tails_changed)
        for tail in self._watches.keys() - tails:
            self._watches.pop(tail).task.cancel()
        for key, feeder in list(self._feeders.items()):
            if key not in wanted or wanted[key].endpoint != feeder.target.endpoint:
                self._feeders.pop(key).task.cancel()
        for key, target in wanted.items():
            if key not in self._feeders:
                # The id cannot be guessed, so nobody else can tag a request for this link.
                gateway = secrets.token_urlsafe(12)
                self._feeders[key] = Feeder(target, gateway, self._session, self._metrics)
            self._feeders[key].configure(target, [self._watches[tail] for tail in target.tails])

    def tag(self, model: str, url: str) -> str | None:
        """Also while the link is down: the engine announces tagged requests once it is back."""
        feeder = self._feeders.get((model, url))
        if feeder is None or feeder.target.paused:
            return None
        return f"{feeder.gateway}.{next(self._requests)}"

    def status(self, model: str, url: str) -> dict[str, object] | None:
        feeder = self._feeders.get((model, url))
        return feeder.status() if feeder else None

    async def close(self) -> None:
        tasks = [part.task for part in self._feeders.values()]
        tasks += [watch.task for watch in self._watches.values()]
        self.configure(())
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    def _tails_changed(self) -> None:
        for feeder in self._feeders.values():
            feeder.refresh()
