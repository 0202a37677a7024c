"""The models and their replicas, as the config and DNS have them now."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Config, Model
from spectre.gateway.failures.causes import describe
from spectre.gateway.failures.tasks import keep_running
from spectre.gateway.proxy.balance import Balancer
from spectre.gateway.proxy.errors import unknown_model
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.proxy.replica import Replica, endpoint_of
from spectre.gateway.proxy.resolve import is_address, resolve

logger = logging.getLogger("spectre.proxy")

RESOLVE_SECONDS = 5.0
_FIRST_RESOLVE_SECONDS = 0.5  # the longest that a reload waits for a new name


@dataclass(frozen=True)
class Service:
    """One model with its replicas. A request keeps the one it began with over a reload."""

    name: str
    config: Model
    replicas: tuple[Replica, ...]
    is_tail: bool
    balancer: Balancer

    def usable(self) -> list[Replica]:
        """With none healthy, all are tried: one may have come up since its last check."""
        if len(self.replicas) == 1:
            return [*self.replicas]
        return [replica for replica in self.replicas if replica.healthy] or [*self.replicas]


class Fleet:
    def __init__(
        self, session: aiohttp.ClientSession, metrics: Metrics, rebuilt: Callable[[], None]
    ) -> None:
        self.services: dict[str, Service] = {}
        self.unresolved: dict[str, str] = {}  # host: why
        self._config = Config(models={})
        self._fallback: str | None = None
        self._session = session
        self._metrics = metrics
        self._rebuilt = rebuilt
        self._names: dict[str, Service] = {}
        self._addresses: dict[str, tuple[str, ...]] = {}
        self._resolvers: dict[str, asyncio.Task[None]] = {}
        self._replicas: dict[tuple[str, str, Endpoint], Replica] = {}
        self._monitors: dict[Replica, asyncio.Task[None]] = {}

    def find(self, name: str | None) -> Service:
        if name is None:
            return next(iter(self.services.values()))
        # SGLang reads "base:adapter" as a LoRA adapter of the base model.
        if service := self._names.get(name) or self._names.get(name.partition(":")[0]):
            return service
        if self._fallback is None:
            raise unknown_model(name)
        return self.services[self._fallback]

    async def prepare(self, config: Config) -> None:
        """Looks up the new names of a config, so that `apply` leaves no model without replicas."""
        waits = []
        for host in _hosts(config) - self._resolvers.keys():
            tried = asyncio.get_running_loop().create_future()
            self._resolvers[host] = keep_running(partial(self._keep_resolving, host, tried), "dns")
            waits.append(tried)
        if waits:
            await asyncio.wait(waits, timeout=_FIRST_RESOLVE_SECONDS)

    def apply(self, config: Config) -> None:
        self._config = config
        self._fallback = config.fallback
        for host in self._resolvers.keys() - _hosts(config):
            self._resolvers.pop(host).cancel()
            self._addresses.pop(host, None)
            self.unresolved.pop(host, None)
        self._rebuild()

    async def close(self) -> None:
        tasks = [*self._resolvers.values(), *self._monitors.values()]
        self.apply(Config(models={}))
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_resolving(self, host: str, tried: asyncio.Future[None]) -> None:
        while True:
            try:
                addresses = await resolve(host)
            except OSError as error:  # the last addresses stay, and health checks judge them
                if host not in self.unresolved:
                    logger.warning("cannot resolve %s: %s", host, describe(error))
                self.unresolved[host] = describe(error)
            else:
                self.unresolved.pop(host, None)
                if addresses != self._addresses.get(host):
                    self._addresses[host] = addresses
                    self._rebuild()
            if not tried.done():
                tried.set_result(None)
            await asyncio.sleep(RESOLVE_SECONDS if host in self._addresses else 1.0)

    def _rebuild(self) -> None:
        before, self._replicas = self._replicas, {}
        services = {}
        tails = self._config.tails
        for name, model in self._config.models.items():
            replicas: dict[str, Replica] = {}
            for url in model.urls:
                written = url.address.host
                for host in (written,) if is_address(written) else self._addresses.get(written, ()):
                    endpoint = endpoint_of(model, url, host)
                    if endpoint.url not in replicas:
                        key = (name, written, endpoint)
                        replica = before.pop(key, None) or self._monitored(
                            Replica(name, url, host, endpoint, self._health_changed)
                        )
                        replicas[endpoint.url] = self._replicas[key] = replica
            balancer = self.services[name].balancer if name in self.services else Balancer()
            services[name] = Service(name, model, (*replicas.values(),), name in tails, balancer)
        # Two spellings of one server, such as localhost and 127.0.0.1, meet only in its address.
        lent = {replica.endpoint.url for name in tails for replica in services[name].replicas}
        for name, service in services.items():
            if any(replica.endpoint.url in lent for replica in service.replicas):
                services[name] = replace(service, is_tail=True)
        for replica in before.values():
            replica.pool.close()
            self._monitors.pop(replica).cancel()
        for name in self.services.keys() - services.keys():
            self._metrics.replicas.labels(name).set(0)
            self._metrics.healthy.labels(name).set(0)
        self.services = services
        self._index()
        self._rebuilt()

    def _monitored(self, replica: Replica) -> Replica:
        self._monitors[replica] = keep_running(partial(replica.monitor, self._session), "health")
        return replica

    def _health_changed(self, replica: Replica, ejected: bool) -> None:
        if ejected:
            self._metrics.ejections.labels(replica.model).inc()
        self._index()

    def _index(self) -> None:
        services = self.services.values()
        names: dict[str, Service] = {}
        for service in reversed(services):  # where engines share a served name, the first wins
            names |= {name: service for r in service.replicas for name in r.served_names}
            healthy = sum(replica.healthy for replica in service.replicas)
            self._metrics.replicas.labels(service.name).set(len(service.replicas))
            self._metrics.healthy.labels(service.name).set(healthy)
        self._names = names | {n: s for s in services for n in (s.name, *s.config.aliases)}


def _hosts(config: Config) -> set[str]:
    hosts = {url.address.host for model in config.models.values() for url in model.urls}
    return {host for host in hosts if not is_address(host)}
