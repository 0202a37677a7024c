"""A request's way through the gateway: admit, read, route, send, account."""

import asyncio
import logging
import random
from hashlib import blake2b
from time import monotonic

import aiohttp
from aiohttp import web

from spectre.gateway.config.schema import Config
from spectre.gateway.failures.causes import describe
from spectre.gateway.failures.shortage import shortage
from spectre.gateway.proxy import broadcast, catalog, headers
from spectre.gateway.proxy.access import Access, refuse_draft_priority
from spectre.gateway.proxy.budget import Budget
from spectre.gateway.proxy.client import RelayedResponse
from spectre.gateway.proxy.connections import Connections
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.fleet import Fleet, Service
from spectre.gateway.proxy.hooks import NO_HINTS, Hooks, RequestHints
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.proxy.relay import Relay
from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.request import Outcome, ProxiedRequest
from spectre.gateway.proxy.responses import ResponseLocator
from spectre.gateway.proxy.routes import Kind, classify
from spectre.gateway.proxy.routing_fields import RoutingFields, RoutingReader
from spectre.gateway.proxy.subrequest import Subrequest
from spectre.gateway.proxy.upstream import Upstream

logger = logging.getLogger("spectre.proxy")
access_log = logging.getLogger("spectre.access")

MAX_REPLICAS_TRIED = 4
# Between tries at a descriptor. Together they outlast a new connection's grace.
DESCRIPTOR_PAUSES = (0.01, 0.05, 0.25, 1.0)
_IDLE_CLOSED_AT_ONCE = 4


class Proxy:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        session: aiohttp.ClientSession,
        metrics: Metrics,
        hooks: Hooks,
    ) -> None:
        self.metrics = metrics
        self.access = Access(config)
        self.budget = Budget(config.limits, metrics)
        self.responses = ResponseLocator()
        self.connections = Connections()
        self.draining = False
        self._routing_reader = RoutingReader()
        self.fleet = fleet
        self._session = session
        self._hooks = hooks

    def apply(self, config: Config) -> None:
        self.access = Access(config)
        self.budget.limits = config.limits

    def keeps_alive(self) -> bool:
        return not (self.draining or self.connections.over_capacity)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        proxied = ProxiedRequest(
            request, self.budget, self.metrics, self.responses, self.keeps_alive
        )
        try:
            response = await self._admit(proxied)
        except web.HTTPException as answer:
            proxied.status = answer.status
            return web.Response(status=answer.status)
        except Exception as error:
            if lack := shortage(error):
                return _shed(proxied, lack)
            if isinstance(error, GatewayError):
                proxied.status = error.status
                return error.response(proxied.path)
            proxied.status = 500
            raise
        else:
            if isinstance(response, web.Response):
                proxied.status = response.status
            return response
        finally:
            self._account(proxied)

    async def _admit(self, proxied: ProxiedRequest) -> web.StreamResponse:
        request = proxied.request
        access = self.access  # a reload replaces it
        if request.method == "CONNECT" or not proxied.target.startswith("/"):
            raise GatewayError(400, "invalid_path", "the request's target must be a path")
        shared_headers = headers.forwarded(request, self.budget.limits.headers)
        query = proxied.target.partition("?")[2]
        proxied.route = route = classify(proxied.path, request.method, query)
        access.admit(request, route)
        if self.connections.capacity <= self.budget.requests < self.budget.limits.requests:
            lack = f"its file descriptors allow {self.connections.capacity} requests"
            return _shed(proxied, lack)
        self.budget.open()
        try:
            if route.kind is Kind.CATALOG:
                services = list(self.fleet.services.values())
                subrequest = Subrequest(self._session, access, request)
                return await catalog.answer(services, subrequest, route)
            await proxied.upload.read(request)
            service, replicas, prefix = await self._route(proxied, access)
            if route.every_replica and len(service.replicas) > 1:
                credentials = access.credentials(request, route, service.config.key)
                lines = shared_headers + headers.lines(credentials)
                body = proxied.upload.pieces
                sent = broadcast.PoolRequest(request.method, proxied.target, lines, body)
                return await broadcast.answer(self._session, service.replicas, sent)
            return await self._forward(proxied, access, service, replicas, prefix, shared_headers)
        finally:
            proxied.upload.release()
            self.budget.close()

    async def _route(
        self, proxied: ProxiedRequest, access: Access
    ) -> tuple[Service, list[Replica], bytes]:
        request = proxied.request
        try:
            routing = await self._routing_reader.read(request, proxied.upload)
        except GatewayError:
            if len(self.fleet.services) > 1 or self.fleet.find(None).is_tail:
                raise
            routing = RoutingFields()  # with one model there is no wrong one
        name = routing.model or ("?" in proxied.target and request.query.get("model")) or None
        service = self.fleet.find(name)
        replicas = None
        if response := _response_id(proxied, routing):
            services = {service.name: service} if name else self.fleet.services
            candidates = [replica for each in services.values() for replica in each.replicas]
            subrequest = Subrequest(self._session, access, request)
            if holder := await self.responses.locate(response, candidates, subrequest):
                service = services[holder.model]
                replicas = [holder]
        proxied.model = service.name
        proxied.hints = _hints(request, service, routing)
        if service.is_tail:
            refuse_draft_priority(request, routing, self._hooks.draft_priority)
        prefix = routing.prefix if len(service.replicas) > 1 else b""
        return service, replicas or service.usable(), prefix

    async def _forward(
        self,
        proxied: ProxiedRequest,
        access: Access,
        service: Service,
        replicas: list[Replica],
        prefix: bytes,
        shared_headers: bytes,
    ) -> RelayedResponse:
        request = proxied.request
        generates = proxied.route.kind is Kind.GENERATION and request.method in ("POST", "PUT")
        drafts = generates and _is_chosen(request, service)
        if drafts and service.config.shadow:
            drafts = False
            observe = self._hooks.observe_answer
            proxied.observer = observe(service.name, proxied.route.label, proxied.upload.start)
        credentials = access.credentials(request, proxied.route, service.config.key)
        shared_headers += headers.lines(credentials)
        if request.body_exists or "Content-Length" in request.headers:
            shared_headers += b"Content-Length: %d\r\n" % proxied.upload.size
        target = proxied.target.encode(errors="surrogateescape")
        for retries in range(min(len(replicas), MAX_REPLICAS_TRIED)):
            if retries:
                self.metrics.retries.labels(service.name).inc()
            replica = proxied.replica = service.balancer.choose(replicas, prefix)
            tag = None
            if generates:
                proxied.attempt = self._hooks.begin_attempt(
                    service.name, replica.endpoint.url, proxied.hints if drafts else None
                )
                tag = proxied.attempt.tag if proxied.attempt else None
                proxied.arm = "drafts" if tag else "plain"
            head = b"%b %b%b%b%b%b\r\n" % (
                request.method.encode(),
                replica.prefix,
                target,
                replica.host_line,
                shared_headers,
                headers.tag_lines(tag) if tag else b"",
            )
            if await self._send(proxied, replica, head):
                return RelayedResponse(proxied.keep_alive and proxied.outcome is Outcome.WHOLE)
            replicas = [other for other in replicas if other is not replica]
        message = f"no engine of the model {service.name!r} can be reached"
        raise GatewayError(503, "engine_unavailable", message)

    async def _send(self, proxied: ProxiedRequest, replica: Replica, head: bytes) -> bool:
        """Make one attempt. False if the engine cannot have started, so another may be tried."""
        replica.in_flight += 1
        replica.requests += 1
        try:
            outcome = Outcome.UNSENT
            if upstream := replica.pool.reuse():
                outcome = await Relay(proxied, replica, upstream).run(head)
                if outcome is Outcome.UNSENT:
                    self.metrics.retries.labels(replica.model).inc()
            if outcome is Outcome.UNSENT:
                try:
                    upstream = await self._connect(replica)
                except OSError as error:
                    if shortage(error):
                        raise
                    replica.eject(describe(error))
                    return False
                outcome = await Relay(proxied, replica, upstream).run(head)
        finally:
            replica.in_flight -= 1
            if proxied.attempt:
                for on_end in proxied.attempt.on_end:
                    on_end()
                proxied.attempt = None
        if outcome is Outcome.UNANSWERED:
            raise GatewayError(502, "engine_failed", f"no answer: {proxied.problem}")
        return True

    async def _connect(self, replica: Replica) -> Upstream:
        """Out of descriptors, it gives up idle connections on both sides and tries again."""
        for pause in DESCRIPTOR_PAUSES:
            try:
                return await replica.pool.connect()
            except OSError as error:
                if not shortage(error):
                    raise
            self.connections.close_idle(_IDLE_CLOSED_AT_ONCE)
            for service in self.fleet.services.values():
                for each in service.replicas:
                    each.pool.trim(0)
            await asyncio.sleep(pause)
        return await replica.pool.connect()

    def _account(self, proxied: ProxiedRequest) -> None:
        if proxied.meter:
            proxied.meter.on_end(proxied.outcome is Outcome.WHOLE)
        if proxied.observer:
            proxied.observer.on_end(proxied.outcome is Outcome.WHOLE)
        proxied.on_content = None  # may be one of its own methods, and so a cycle
        self.metrics.requests(proxied.model, proxied.route.label, proxied.status).inc()
        if proxied.outcome is Outcome.CUT:
            self.metrics.cuts.labels(proxied.model).inc()
        if proxied.outcome in (Outcome.CUT, Outcome.UNANSWERED):
            logger.warning("%s", proxied.problem, extra=_fields(proxied))
        if access_log.isEnabledFor(logging.INFO):
            access_log.info("request", extra=_fields(proxied))


def _shed(proxied: ProxiedRequest, lack: str) -> web.Response:
    """A 503 for lack of resources. It closes the connection, which gives its descriptor back."""
    error = GatewayError(503, "gateway_overloaded", f"the gateway is overloaded: {lack}")
    proxied.status = error.status
    response = error.response(proxied.path)
    response.force_close()
    return response


def _response_id(proxied: ProxiedRequest, routing: RoutingFields) -> str | None:
    if proxied.route.kind is Kind.FOLLOW_UP:
        return proxied.route.subject
    return routing.previous_response if proxied.route.label.startswith("/v1/responses") else None


def _hints(request: web.BaseRequest, service: Service, routing: RoutingFields) -> RequestHints:
    if service.config.lookup == "tenant":
        keys = repr([request.headers.get(name) for name in ("Authorization", "x-api-key")])
        return RequestHints(routing.prediction, blake2b(keys.encode(), digest_size=16).digest())
    return RequestHints(routing.prediction) if routing.prediction else NO_HINTS


def _is_chosen(request: web.BaseRequest, service: Service) -> bool:
    """Whether the request gets drafts or, in shadow mode, is replayed."""
    switch = request.headers.get("x-spectre", "on").lower()
    if switch not in ("on", "off"):
        raise GatewayError(400, "invalid_header", "the header x-spectre takes `on` or `off`")
    model = service.config
    return (
        switch == "on" and model.is_target and random.random() < (model.shadow or model.speculate)
    )


def _fields(proxied: ProxiedRequest) -> dict[str, object]:
    """A log line's fields: not the query or the body, which may hold a prompt or a key."""
    request = proxied.request
    fields = {
        "method": request.method,
        "path": proxied.path[:200],
        "status": proxied.status,
        "seconds": round(monotonic() - proxied.start, 6),
        "client": request.remote,
        "model": proxied.model,
        "replica": proxied.replica and proxied.replica.endpoint.url,
        "arm": proxied.arm,
        "outcome": proxied.outcome and proxied.outcome.name.lower(),
        "request_id": request.headers.get("X-Request-Id", "")[:200],
        "traceparent": request.headers.get("traceparent", "")[:200],
    }
    return {key: value for key, value in fields.items() if value not in (None, "")}
