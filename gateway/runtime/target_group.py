"""The engines that one URL of a target reaches: itself or, for a router, those behind it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.engines.base import DrafterError
from spectre.gateway.engines.http import KeyRefused, NotOffered
from spectre.gateway.failures import tasks
from spectre.gateway.runtime.link import LinkError
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.prompt_store import PromptStore
from spectre.gateway.runtime.request_hints import TaggedRequests
from spectre.gateway.runtime.router import Listing, list_engines
from spectre.gateway.runtime.tail_replica import TailReplica
from spectre.gateway.runtime.target_replica import Target, TargetReplica

logger = logging.getLogger(__name__)

LIST_SECONDS = 2.0
MAX_REFUSALS = 5  # answers in a row that are no listing; fewer may be from a proxy in between


class TargetGroup:
    """Its links share one gateway id, so a tag is good for whichever engine gets the request."""

    def __init__(
        self,
        target: Target,
        compressor: Compressor,
        session: aiohttp.ClientSession,
        metrics: DraftMetrics,
        prompts: PromptStore,
        drafting_changed: Callable[[], None],
        stop: Callable[[asyncio.Task[None]], None],
    ) -> None:
        self.target = target
        self.requests = TaggedRequests()
        self.replicas: dict[Endpoint, TargetReplica] = {}
        self._compressor = compressor
        self._session = session
        self._metrics = metrics
        self._prompts = prompts
        self._drafting_changed = drafting_changed
        self._stop = stop
        self._drafters: list[TailReplica] = []
        self._listing: Listing | None = None  # None unless the URL is known to be a router's
        self._following: asyncio.Task[None] | None = None
        self._link_to([target.endpoint])

    @property
    def drafting(self) -> bool:
        if self._listing and self._listing.problem:
            return False
        return all(replica.drafting for replica in self.replicas.values())

    @property
    def has_plugin_tail(self) -> bool:
        """Only such a tail can draw under the target's noise."""
        return any(tail.engine and tail.engine.facts.plugin for tail in self._drafters)

    def configure(
        self, target: Target, drafters: list[TailReplica], compressor: Compressor
    ) -> None:
        self.target, self._drafters, self._compressor = target, drafters, compressor
        for endpoint, replica in self.replicas.items():
            replica.configure(replace(target, endpoint=endpoint), drafters, compressor)

    def close(self) -> None:
        if self._following:
            self._stop(self._following)
        self._link_to([])

    def status(self) -> dict[str, Any]:
        engines = {endpoint.url: replica.status() for endpoint, replica in self.replicas.items()}
        status: dict[str, Any]
        if self._listing is None:
            status = engines[self.target.endpoint.url] | {"engines": None}
        else:
            status = _sum(engines, self._listing.problem)
            if self.target.paused:
                status["problem"] = "speculate is 0"
        if self.requests.unannounced and any(each["linked"] for each in engines.values()):
            status["without_drafts"]["not_announced"] = len(self.requests.unannounced)
        return status

    def _link_to(self, endpoints: Sequence[Endpoint]) -> None:
        """Engines that stay keep their links."""
        before, self.replicas = self.replicas, {}
        for endpoint in endpoints:
            kept = before.pop(endpoint, None)
            self.replicas[endpoint] = kept or self._replica(endpoint)
        for replica in before.values():
            self._stop(replica.task)

    def _replica(self, endpoint: Endpoint) -> TargetReplica:
        target = replace(self.target, endpoint=endpoint)
        replica = TargetReplica(
            target,
            self._compressor,
            self._session,
            self._metrics,
            self._prompts,
            self.requests,
            self._drafting_changed,
            None if self._listing else self._is_router,
        )
        replica.configure(target, self._drafters, self._compressor)
        return replica

    async def _is_router(self) -> bool:
        try:
            listing = await self._list()
        except KeyRefused as error:
            raise LinkError("unauthorized", str(error)) from None
        except DrafterError:
            return False
        self._use(listing)
        self._following = tasks.keep_running(self._follow, "router")
        return True

    async def _list(self) -> Listing:
        return await list_engines(self._session, self.target.endpoint, self.target.model)

    async def _follow(self) -> None:
        """Until something else answers at the router's address."""
        refusals = 0  # in a row
        while self._listing:
            await asyncio.sleep(LIST_SECONDS)
            try:
                self._use(await self._list())
                refusals = 0
            except DrafterError as error:
                refused = isinstance(error, NotOffered) and not isinstance(error, KeyRefused)
                refusals = refusals + 1 if refused else 0
                if refusals >= MAX_REFUSALS:
                    self._use(None)
                else:  # the engines that it last listed may still have requests
                    self._use(replace(self._listing, problem=f"the router's {error}"))

    def _use(self, listing: Listing | None) -> None:
        before, self._listing = self._listing, listing
        if listing and listing.problem and listing.problem != (before and before.problem):
            logger.warning(
                "%s at %s: %s", self.target.model, self.target.endpoint.url, listing.problem
            )
        if (before is None) != (listing is None):
            self._link_to([])  # a router may list its own URL
        self._link_to(listing.decoding if listing else [self.target.endpoint])
        self._drafting_changed()


def _sum(engines: dict[str, dict[str, Any]], problem: str | None) -> dict[str, Any]:
    """A router's status. Estimates and drafters are those of its busiest engine."""
    each = engines.values()
    problems = (f"{url}: {own['problem']}" for url, own in engines.items() if own["problem"])
    problem = problem or next(problems, None)
    nothing: dict[str, Any] = {"mode": "off", "drafters": [], "estimates": None}
    return max(each, key=lambda own: (own["drafting"], own["sequences"]), default=nothing) | {
        "linked": bool(each) and all(own["linked"] for own in each),
        "drafting": problem is None,
        "problem": problem,
        "sequences": sum(own["sequences"] for own in each),
        "without_drafts": dict(sum((Counter(own["without_drafts"]) for own in each), Counter())),
        "engines": [{"url": url, **own} for url, own in engines.items()],
    }
