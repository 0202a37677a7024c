"""One gateway process: its parts, and how it starts and stops."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

import aiohttp
from aiohttp import web

from spectre.gateway.config.schema import Config
from spectre.gateway.config.tls import server_context
from spectre.gateway.engines.base import DRAFT_PRIORITY
from spectre.gateway.proxy.acceptor import Acceptor
from spectre.gateway.proxy.client import Client, RelayedResponse
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.fleet import Fleet, Service
from spectre.gateway.proxy.handler import Proxy
from spectre.gateway.proxy.headers import wants_websocket
from spectre.gateway.proxy.hooks import Hooks
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.runtime.tail_replica import Tail
from spectre.gateway.runtime.target_replica import Target
from spectre.gateway.server.admin import ROUTE_PREFIX, AppliedConfig, GatewayRoutes
from spectre.gateway.server.listeners import Listeners
from spectre.gateway.server.peers import Peers
from spectre.gateway.shadow.manager import ShadowManager
from spectre.gateway.speculation.messages import Settings

logger = logging.getLogger("spectre.gateway")

_DRAIN_POLL_SECONDS = 0.05

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Gateway:
    def __init__(self, config: Config, peers: Peers | None = None) -> None:
        self.applied = AppliedConfig(config)
        self.metrics = Metrics()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.manager = SpeculationManager(self.metrics.registry)
        self.shadows = ShadowManager(self.manager)
        self.fleet = Fleet(self._session, self.metrics, self._configure_drafting)
        hooks = Hooks(self.manager.begin_attempt, self.shadows.tap, DRAFT_PRIORITY)
        self.proxy = Proxy(config, self.fleet, self._session, self.metrics, hooks)
        self.routes = GatewayRoutes(self.applied, self.proxy, self.manager, self.shadows, peers)
        self._tls: ssl.SSLContext | None = None
        self._main = web.Server(self._handle, handler_cancellation=True)
        handle_status = partial(self._respond, handler=self.routes.private)
        self._status = web.Server(handle_status, handler_cancellation=True)
        self._acceptors: list[Acceptor] = []  # the main one first

    async def start(self, listeners: Listeners) -> None:
        config = self.applied.config
        await self.apply(config)
        front = None
        if config.tls:
            front = server_context(config.tls)
            # Each handshake moves to the newest context, which is how certificates are renewed.
            front.sni_callback = lambda connection, *_: setattr(connection, "context", self._tls)
        self._listen(self._main, listeners.main, front)
        if listeners.status:
            self._listen(self._status, listeners.status, None)
        await self.routes.start()

    async def apply(self, config: Config) -> None:
        await self.fleet.prepare(config)
        self._tls = server_context(config.tls) if config.tls else None
        # Nothing is awaited from here on, so no request sees half of each config.
        self.applied.config = config
        self.proxy.apply(config)
        self.fleet.apply(config)
        self.applied.generation += 1
        self.report(None)

    def report(self, config_error: str | None) -> None:
        self.applied.error = config_error
        self.metrics.config_valid.set(config_error is None)

    async def drain(self) -> None:
        """Turns readiness off, accepts for a moment longer, and waits for open requests."""
        self.proxy.draining = True
        await asyncio.sleep(self.applied.config.shutdown.delay)
        self._acceptors[0].close()
        await asyncio.sleep(_DRAIN_POLL_SECONDS)  # for requests on connections just accepted
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.applied.config.shutdown.drain):
                while self.proxy.budget.requests or self._unsent():
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        self.routes.close()
        for acceptor in self._acceptors:
            acceptor.close()
        if self.proxy.budget.requests:
            logger.warning("cutting %d open requests", self.proxy.budget.requests)
        for connection in (*self._main.connections, *self._status.connections):
            client = cast(Client, connection)
            client.reset() if client.sender else client.force_close()
        await asyncio.gather(self._main.shutdown(1), self._status.shutdown(1))
        await self.fleet.close()  # which configures no targets, and so ends shadow mode too
        await self.manager.close()
        await self._session.close()

    def _unsent(self) -> bool:
        transports = (connection.transport for connection in self._main.connections)
        return any(transport and transport.get_write_buffer_size() for transport in transports)

    def _listen(self, server: web.Server, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        def make_client() -> Client:
            return Client(server, self.applied.config.limits.headers, self.proxy.connections)

        self._acceptors.append(Acceptor(sock, tls, make_client, self.proxy.connections))

    def _configure_drafting(self) -> None:
        services = [each for each in self.fleet.services.values() if each.config.is_target]
        targets = [target for service in services for target in self._targets(service)]
        speculating = [s.name for s in services if s.config.speculate and not s.config.shadow]
        self.manager.configure(targets, speculating)
        self.shadows.configure(target for target in targets if target.shadow)

    def _targets(self, service: Service) -> list[Target]:
        model = service.config
        services = self.fleet.services
        tails = tuple(
            Tail.of(name, services[name].config, tail.endpoint)
            for name in model.drafters
            for tail in services[name].replicas
        )
        settings = Settings(model.mode, model.draft_length, lookup=model.lookup != "off")
        return [
            Target(
                service.name,
                replica.endpoint,
                tails,
                settings,
                model.compression,
                model.tokenizer,
                paused=model.speculate == 0,
                shadow=bool(model.shadow),
                engine=model.engine,
            )
            for replica in service.replicas
        ]

    def _handle(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        own = request.raw_path.startswith(ROUTE_PREFIX)
        return self._respond(request, self.routes.public if own else self.proxy.handle)

    async def _respond(self, request: web.BaseRequest, handler: Handler) -> web.StreamResponse:
        try:
            response = await handler(request)
        except GatewayError as error:
            response = error.response()
        # After a declined upgrade, older versions of aiohttp read no further request.
        unread = not request.content.is_eof()
        unusable = unread or wants_websocket(request)
        # A relayed answer has told its client already whether the connection stays.
        relayed = isinstance(response, RelayedResponse)
        over_capacity = self.proxy.connections.over_capacity and not relayed
        client = cast(Client, request.protocol)
        if unusable or over_capacity or self.proxy.draining:
            response.force_close()
        else:
            client.answered()
        if unread:
            client.refused_upload()
        return response
