"""The routes under /spectre/, which the gateway answers itself, and its status document."""

import asyncio
from importlib.metadata import version
from typing import TYPE_CHECKING

from aiohttp import web

from spectre.gateway import tasks
from spectre.gateway.page.document import page
from spectre.gateway.page.history import History
from spectre.gateway.page.overview import overview
from spectre.gateway.page.recorder import Recorder
from spectre.gateway.page.status import Status
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.fleet import Service
from spectre.gateway.server.peers import Peers, View, add

if TYPE_CHECKING:
    from spectre.gateway.server.app import Gateway

OWN_PREFIX = "/spectre/"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VERSION = version("spectre-gateway")


class OwnRoutes:
    def __init__(self, gateway: "Gateway", peers: Peers | None) -> None:
        self._gateway, self._peers = gateway, peers
        self._server: asyncio.Server | None = None
        self._recorder = Recorder(gateway.metrics, gateway.manager)
        self._recording: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._recording = tasks.keep_running(self._recorder.run, "page history")
        if self._peers:
            self._server = await self._peers.serve(self._view)

    def close(self) -> None:
        if self._recording:
            self._recording.cancel()
        if self._server:
            self._server.close()

    async def public(self, request: web.BaseRequest) -> web.Response:
        """On the address that clients use."""
        if request.path not in ("/spectre/live", "/spectre/ready"):
            if self._gateway.config.status_listen:
                message = (
                    "the page, status and metrics are on the gateway's `status_listen` address"
                )
                raise GatewayError(404, "not_found", message)
            if request.path != OWN_PREFIX:  # the page holds no data, and asks for the key
                self._gateway.proxy.access.authenticate(request)
        return await self.private(request)

    async def private(self, request: web.BaseRequest) -> web.Response:
        """On `status_listen`, which takes no key."""
        if request.method not in ("GET", "HEAD"):
            refusal = GatewayError(405, "method_not_allowed", "this route takes GET").response()
            refusal.headers["Allow"] = "GET, HEAD"
            return refusal
        match request.path:
            case "/spectre/live":
                return web.json_response({"live": True})
            case "/spectre/ready":
                if reason := self._not_ready():
                    raise GatewayError(503, "not_ready", reason)
                return web.json_response({"ready": True})
            case "/spectre/metrics":
                return web.Response(
                    body=self._gateway.metrics.render(), headers={"Content-Type": _METRICS_TYPE}
                )
            case "/spectre/status":
                return web.json_response(_status_of(await self._views(with_history=False)))
            case "/spectre/":
                return page()
            case "/spectre/page.json":
                return await self._overview()
        raise GatewayError(404, "not_found", "try /spectre/, or its live, ready, status or metrics")

    async def _overview(self) -> web.Response:
        views, history = await self._views(with_history=True), History()
        config, now = self._gateway.config, self._recorder.slot  # as in the first view
        for key, series in [each for view in views for each in view.history.items()]:
            history.merge(key, series)
            await asyncio.sleep(0)
        shown = await overview(config, _status_of(views), history, now)
        return web.json_response(shown, headers={"Cache-Control": "no-store"})

    async def _views(self, with_history: bool) -> list[View]:
        """This worker's first."""
        others = await self._peers.views(with_history) if self._peers else []
        return [self._view(with_history), *others]

    def _view(self, with_history: bool) -> View:
        if not with_history:
            return View(self.status())
        self._recorder.record()
        return View(self.status(), self._recorder.history.series)

    def _not_ready(self) -> str | None:
        if self._gateway.proxy.draining:
            return "the gateway is shutting down"
        services = self._gateway.fleet.services.values()
        if not any(replica.healthy for service in services for replica in service.replicas):
            return "no engine is healthy"
        return None

    def status(self) -> Status:
        gateway, problem = self._gateway, self._not_ready()
        return {
            "version": _VERSION,
            "ready": problem is None,
            "problem": problem,
            "workers": 1,
            "in_flight": gateway.proxy.budget.requests,
            "buffered_bytes": gateway.proxy.budget.buffered,
            "config": {"generation": gateway.generation, "error": gateway.config_error},
            "unresolved": dict(gateway.fleet.unresolved),
            "models": {name: self._describe(each) for name, each in gateway.fleet.services.items()},
        }

    def _describe(self, service: Service) -> Status:
        manager = self._gateway.manager
        return {
            "aliases": service.config.aliases,
            "drafters": service.config.drafters,
            "speculate": service.config.speculate,
            "shadow": self._gateway.shadows.status(service.name),
            "shadow_skipped": self._gateway.shadows.skipped(service.name),
            "replicas": [
                {
                    "url": replica.endpoint.url,
                    "healthy": replica.healthy,
                    "problem": replica.problem,
                    "in_flight": replica.in_flight,
                    "requests": replica.requests,
                    "speculation": manager.status(service.name, replica.endpoint.url),
                }
                for replica in service.replicas
            ],
        }


def _status_of(views: list[View]) -> Status:
    for other in views[1:]:
        add(views[0].status, other.status)
    return views[0].status
