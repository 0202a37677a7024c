"""Owns one worker's target replicas and tail replicas, and keeps them in step with the config."""

import asyncio
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

import aiohttp
from prometheus_client import CollectorRegistry

from spectre.engine_patches.protocol import NOISE_SUFFIX
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.engines.http import impatient_socket
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.proxy.hooks import Attempt, RequestHints
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.prompt_store import PromptStore
from spectre.gateway.runtime.request_hints import TaggedRequests
from spectre.gateway.runtime.tail_queue import TailQueue
from spectre.gateway.runtime.tail_replica import Tail, TailReplica
from spectre.gateway.runtime.target_group import TargetGroup
from spectre.gateway.runtime.target_replica import Target, TargetReplica
from spectre.gateway.speculation.lending.scheduler import LendingLimits

KEEP_ALIVE_SECONDS = 3  # under the engines' 5, so that none closes a connection first
MAX_PREDICTED = 16 << 20  # characters in all open requests' predictions; further ones are unused


class SpeculationManager:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        self.tail_queues: dict[str, TailQueue] = {}  # by the tail's URL, whatever names it has
        self.tail_changed: Callable[[str], None] = lambda url: None  # for shadow mode
        self.metrics = DraftMetrics(registry)
        # No limit on connections: the controller has at most one call in flight for each sequence.
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, socket_factory=impatient_socket
        )
        self.session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar()
        )
        self.target_groups: dict[tuple[str, str], TargetGroup] = {}  # by model and URL
        self._speculating: Collection[str] = ()
        self._tail_replicas: dict[object, TailReplica] = {}
        self._compressors: dict[str, Compressor] = {}
        self._prompts = PromptStore()
        self._closing: set[asyncio.Task[None]] = set()
        self._requests = itertools.count(1)
        self._predicted = 0

    def configure(self, targets: Iterable[Target], speculating: Collection[str] = ()) -> None:
        """Replicas that stay keep their links, and what was learned about them.

        `speculating` names the models that `spectre_drafting` reports, with replicas or without.
        """
        for model in self._speculating:
            if model not in speculating:
                self.metrics.drafting.labels(model).set(math.nan)  # workers cannot drop a series
        self._speculating = ()  # no report until every replica is configured
        wanted = {(target.model, target.endpoint.url): target for target in targets}
        self._configure_tails([tail for target in wanted.values() for tail in target.tails])
        compression = {target.model: target.compression for target in wanted.values()}
        for model, compressor in list(self._compressors.items()):
            if compression.get(model) != compressor.settings:
                self.await_at_close(spawn(self._compressors.pop(model).close(), "compression"))
        for model in compression.keys() - self._compressors.keys():
            self._compressors[model] = Compressor(compression[model])
        wanted = {key: each for key, each in wanted.items() if not each.shadow}
        for key, group in list(self.target_groups.items()):
            if key not in wanted or wanted[key].endpoint != group.target.endpoint:
                self.target_groups.pop(key).close()
        for key, target in wanted.items():
            compressor = self._compressors[target.model]
            if key not in self.target_groups:
                changed = partial(self._report_drafting, target.model)
                shared = self.session, self.metrics, self._prompts
                self.target_groups[key] = TargetGroup(
                    target, compressor, *shared, changed, self.stop
                )
            self.target_groups[key].configure(target, self.tail_replicas(target), compressor)
        self._speculating = speculating
        for model in speculating:
            self._report_drafting(model)

    @property
    def target_replicas(self) -> Iterator[TargetReplica]:
        return (each for group in self.target_groups.values() for each in group.replicas.values())

    def tail_replicas(self, target: Target) -> list[TailReplica]:
        return [self._tail_replicas[tail.identity] for tail in target.tails]

    def compressor(self, model: str) -> Compressor:
        return self._compressors[model]

    def begin_attempt(self, model: str, url: str, hints: RequestHints | None) -> Attempt | None:
        """The proxy's hook: tag a request for a target, and count one for a tail as native."""
        attempt = None
        group = self.target_groups.get((model, url)) if hints else None
        # Also while the link is down: the engine announces tagged requests once it is back.
        if hints and group and not group.target.paused:
            suffix = NOISE_SUFFIX if group.has_plugin_tail else ""
            tag = f"{group.requests.gateway}.{next(self._requests)}{suffix}"
            self._add_hints(group.requests, tag, hints)
            attempt = Attempt(tag, on_end=[partial(self._remove_hints, group.requests, tag)])
        if tail_queue := self.tail_queues.get(url):
            native = tail_queue.native_arrives()
            attempt = attempt or Attempt()
            attempt.on_token = partial(tail_queue.native_answers, native)
            attempt.on_end.append(partial(tail_queue.native_leaves, native))
        return attempt

    def status(self, model: str, url: str) -> dict[str, object] | None:
        group = self.target_groups.get((model, url))
        return group.status() if group else None

    def stop(self, task: asyncio.Task[None]) -> None:
        task.cancel()
        self.await_at_close(task)

    def await_at_close(self, task: asyncio.Task[None]) -> None:
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self.configure(())
        await asyncio.gather(*self._closing, return_exceptions=True)
        await self.session.close()

    def _add_hints(self, requests: TaggedRequests, tag: str, hints: RequestHints) -> None:
        if self._predicted + len(hints.prediction) > MAX_PREDICTED:
            hints = RequestHints(tenant=hints.tenant)
        requests.add(tag, hints)
        self._predicted += len(hints.prediction)

    def _remove_hints(self, requests: TaggedRequests, tag: str) -> None:
        self._predicted -= len(requests.pop(tag).prediction)

    def _report_drafting(self, model: str) -> None:
        if model in self._speculating:
            groups = self.target_groups.values()
            drafting = [each.drafting for each in groups if each.target.model == model]
            self.metrics.drafting.labels(model).set(all(drafting) if drafting else 0)

    def _configure_tails(self, tails: list[Tail]) -> None:
        wanted = {tail.identity: tail for tail in tails}
        for identity in self._tail_replicas.keys() - wanted.keys():
            self.stop(self._tail_replicas.pop(identity).task)
        for url in self.tail_queues.keys() - {tail.endpoint.url for tail in tails}:
            self.stop(self.tail_queues.pop(url).task)
        limits: dict[str, list[LendingLimits]] = {}
        for identity, tail in wanted.items():
            url = tail.endpoint.url
            changed = partial(self._tail_changed, url)
            if url not in self.tail_queues:
                self.tail_queues[url] = TailQueue(tail.name, self.metrics, changed)
            if identity not in self._tail_replicas:
                tail_queue = self.tail_queues[url]
                self._tail_replicas[identity] = TailReplica(tail, tail_queue, self.session, changed)
            self._tail_replicas[identity].config = tail
            limits.setdefault(url, []).append(tail.limits)
        for url, each in limits.items():  # an engine under two names gets the stricter of each
            strictest = min(t.max_slowdown for t in each), min(t.draft_steps for t in each)
            self.tail_queues[url].set_limits(LendingLimits(*strictest))

    def _tail_changed(self, url: str) -> None:
        for replica in self.target_replicas:
            if any(tail.endpoint.url == url for tail in replica.target.tails):
                replica.refresh()
        self.tail_changed(url)
