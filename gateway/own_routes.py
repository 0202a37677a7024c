"""The routes under /spectre/, which the gateway answers itself, and its status document."""

import asyncio
import json
from importlib.metadata import version
from typing import TYPE_CHECKING

from aiohttp import web

from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.fleet import Service
from spectre.gateway.status import Peers, Status, add

if TYPE_CHECKING:
    from spectre.gateway.server import Gateway

OWN_PREFIX = "/spectre/"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VERSION = version("spectre-gateway")


class OwnRoutes:
    def __init__(self, gateway: "Gateway", peers: Peers | None) -> None:
        self._gateway, self._peers = gateway, peers
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        if self._peers:
            self._server = await asyncio.start_unix_server(self._tell_peer, self._peers.own_socket)

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def public(self, request: web.BaseRequest) -> web.Response:
        """On the address that clients use."""
        if request.path not in ("/spectre/live", "/spectre/ready"):
            if self._gateway.config.status_listen:
                message = "status and metrics are on the gateway's `status_listen` address"
                raise GatewayError(404, "not_found", message)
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
                others = await self._peers.statuses() if self._peers else []
                total = self.status()
                for other in others:
                    add(total, other)
                return web.json_response(total)
        raise GatewayError(404, "not_found", "try /spectre/live, ready, status or metrics")

    def _not_ready(self) -> str | None:
        if self._gateway.proxy.draining:
            return "the gateway is shutting down"
        services = self._gateway.fleet.services.values()
        if not any(replica.healthy for service in services for replica in service.replicas):
            return "no engine is healthy"
        return None

    def status(self) -> Status:
        gateway = self._gateway
        return {
            "version": _VERSION,
            "ready": self._not_ready() is None,
            "workers": 1,
            "in_flight": gateway.proxy.budget.requests,
            "buffered_bytes": gateway.proxy.budget.buffered,
            "config": {"generation": gateway.generation, "error": gateway.config_error},
            "unresolved": dict(gateway.fleet.unresolved),
            "models": {name: self._describe(each) for name, each in gateway.fleet.services.items()},
        }

    def _describe(self, service: Service) -> Status:
        accelerator = self._gateway.accelerator
        return {
            "aliases": service.config.aliases,
            "drafters": service.config.drafters,
            "speculate": service.config.speculate,
            "replicas": [
                {
                    "url": replica.endpoint.url,
                    "healthy": replica.healthy,
                    "problem": replica.problem,
                    "in_flight": replica.in_flight,
                    "requests": replica.requests,
                    "speculation": accelerator.status(service.name, replica.endpoint.url),
                }
                for replica in service.replicas
            ],
        }

    async def _tell_peer(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(json.dumps(self.status()).encode())
        writer.close()
