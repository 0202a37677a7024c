"""The routes under /spectre/, which the gateway answers itself, and its status document."""

import asyncio
from dataclasses import dataclass
from importlib.metadata import version

from aiohttp import web

from spectre.gateway.config.schema import Config
from spectre.gateway.failures import tasks
from spectre.gateway.page import Status
from spectre.gateway.page.document import page
from spectre.gateway.page.history import History
from spectre.gateway.page.overview import overview
from spectre.gateway.page.recorder import Recorder
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.fleet import Service
from spectre.gateway.proxy.handler import Proxy
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.server.peers import Peers, View, add
from spectre.gateway.shadow.manager import ShadowManager

ROUTE_PREFIX = "/spectre/"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VERSION = version("spectre-gateway")


@dataclass
class AppliedConfig:
    config: Config
    generation: int = 0  # how many configs have been applied
    error: str | None = None  # why a newer file was refused


class GatewayRoutes:
    def __init__(
        self,
        applied: AppliedConfig,
        proxy: Proxy,
        manager: SpeculationManager,
        shadows: ShadowManager,
        peers: Peers | None,
    ) -> None:
        self._applied = applied
        self._proxy = proxy
        self._manager = manager
        self._shadows = shadows
        self._peers = peers
        self._server: asyncio.Server | None = None
        self._recorder = Recorder(proxy.metrics, manager)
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
        """Answer on the address that clients use."""
        if request.path not in ("/spectre/live", "/spectre/ready"):
            if self._applied.config.status_listen:
                message = (
                    "the page, status and metrics are on the gateway's `status_listen` address"
                )
                raise GatewayError(404, "not_found", message)
            if request.path != ROUTE_PREFIX:  # the page holds no data, and asks for the key
                self._proxy.access.authenticate(request)
        return await self.private(request)

    async def private(self, request: web.BaseRequest) -> web.Response:
        """Answer on `status_listen`, which takes no key."""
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
                    body=self._proxy.metrics.render(), headers={"Content-Type": _METRICS_TYPE}
                )
            case "/spectre/status":
                return web.json_response(_status_of(await self._views(with_history=False)))
            case "/spectre/":
                return page()
            case "/spectre/page.json":
                return await self._overview()
        raise GatewayError(404, "not_found", "try /spectre/, or its live, ready, status or metrics")

    async def _overview(self) -> web.Response:
        views = await self._views(with_history=True)
        history = History()
        # Both as in the first view: the loop below lets a reload in.
        config = self._applied.config
        now = self._recorder.slot
        for key, series in [each for view in views for each in view.history.items()]:
            history.merge(key, series)
            await asyncio.sleep(0)
        shown = await overview(config, _status_of(views), history, now)
        return web.json_response(shown, headers={"Cache-Control": "no-store"})

    async def _views(self, with_history: bool) -> list[View]:
        """Every worker's view, this one's first."""
        others = await self._peers.views(with_history) if self._peers else []
        return [self._view(with_history), *others]

    def _view(self, with_history: bool) -> View:
        if not with_history:
            return View(self.status())
        self._recorder.record()
        return View(self.status(), self._recorder.history.series)

    def _not_ready(self) -> str | None:
        if self._proxy.draining:
            return "the gateway is shutting down"
        services = self._proxy.fleet.services.values()
        if not any(replica.healthy for service in services for replica in service.replicas):
            return "no engine is healthy"
        return None

    def status(self) -> Status:
        fleet = self._proxy.fleet
        problem = self._not_ready()
        return {
            "version": _VERSION,
            "ready": problem is None,
            "problem": problem,
            "workers": 1,
            "in_flight": self._proxy.budget.requests,
            "buffered_bytes": self._proxy.budget.buffered,
            "config": {"generation": self._applied.generation, "error": self._applied.error},
            "unresolved": dict(fleet.unresolved),
            "models": {name: self._describe(each) for name, each in fleet.services.items()},
        }

    def _describe(self, service: Service) -> Status:
        shadow = self._shadows.models.get(service.name)
        return {
            "aliases": service.config.aliases,
            "drafters": service.config.drafters,
            "speculate": service.config.speculate,
            "shadow": shadow.status() if shadow else None,
            "shadow_skipped": dict(shadow.skipped) if shadow else None,
            "replicas": [
                {
                    "url": replica.endpoint.url,
                    "healthy": replica.healthy,
                    "problem": replica.problem,
                    "in_flight": replica.in_flight,
                    "requests": replica.requests,
                    "speculation": self._manager.status(service.name, replica.endpoint.url),
                }
                for replica in service.replicas
            ],
        }


def _status_of(views: list[View]) -> Status:
    for other in views[1:]:
        add(views[0].status, other.status)
    return views[0].status
