"""A request's way through the gateway: admit, read, route, send, account."""

import asyncio
import logging
import random
from hashlib import blake2b
from time import monotonic

import aiohttp
from aiohttp import web

from spectre.engine_patches.protocol import TAG_HEADER
from spectre.gateway.causes import describe
from spectre.gateway.config.schema import Config
from spectre.gateway.proxy import broadcast, catalog, headers
from spectre.gateway.proxy.access import Access, refuse_draft_priority
from spectre.gateway.proxy.budget import Budget
from spectre.gateway.proxy.call import Call
from spectre.gateway.proxy.client import Written
from spectre.gateway.proxy.connections import Connections
from spectre.gateway.proxy.envelope import Envelope, EnvelopeReader
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.fleet import Fleet, Service
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.proxy.relay import Outcome, Relay
from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.responses import Responses
from spectre.gateway.proxy.routes import Kind, classify
from spectre.gateway.proxy.subrequest import Subrequest
from spectre.gateway.proxy.upstream import Upstream
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.runtime.request_hints import Note
from spectre.gateway.shadow.exchange import MAX_BYTES as MAX_TAPPED
from spectre.gateway.shadow.shadows import Shadows
from spectre.gateway.shortage import shortage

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
        manager: SpeculationManager,
        shadows: Shadows,
    ) -> None:
        self.metrics = metrics
        self.access = Access(config)
        self.budget = Budget(config.limits, metrics)
        self.responses = Responses()
        self.connections = Connections()
        self.draining = False
        self._envelopes = EnvelopeReader()
        self._fleet = fleet
        self._session = session
        self._manager = manager
        self._shadows = shadows

    def apply(self, config: Config) -> None:
        self.access = Access(config)
        self.budget.limits = config.limits

    def keeps_alive(self) -> bool:
        return not (self.draining or self.connections.crowded)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        call = Call(self, request)
        try:
            response = await self._admit(call)
        except web.HTTPException as answer:
            call.status = answer.status
            return web.Response(status=answer.status)
        except Exception as error:
            if lack := shortage(error):
                return _shed(call, lack)
            if isinstance(error, GatewayError):
                call.status = error.status
                return error.response(call.path)
            call.status = 500
            raise
        else:
            if isinstance(response, web.Response):
                call.status = response.status
            return response
        finally:
            self._account(call)

    async def _admit(self, call: Call) -> web.StreamResponse:
        request, access = call.request, self.access
        if request.method == "CONNECT" or not call.target.startswith("/"):
            raise GatewayError(400, "invalid_path", "the request's target must be a path")
        shared_headers = headers.forwarded(request, self.budget.limits.headers)
        call.route = route = classify(call.path, request.method, call.target.partition("?")[2])
        access.admit(request, route)
        if self.connections.capacity <= self.budget.requests < self.budget.limits.requests:
            return _shed(call, f"its file descriptors allow {self.connections.capacity} requests")
        self.budget.open()
        try:
            if route.kind is Kind.CATALOG:
                services = list(self._fleet.services.values())
                subrequest = Subrequest(self._session, access, request)
                return await catalog.answer(services, subrequest, route)
            await call.upload.read(request)
            service, replicas, prefix = await self._route(call, access)
            if route.every_replica and len(service.replicas) > 1:
                key = headers.lines(access.credentials(request, route, service.config.key))
                body = call.upload.pieces
                order = broadcast.Order(request.method, call.target, shared_headers + key, body)
                return await broadcast.answer(self._session, service.replicas, order)
            return await self._forward(call, access, service, replicas, prefix, shared_headers)
        finally:
            call.upload.release()
            self.budget.close()

    async def _route(self, call: Call, access: Access) -> tuple[Service, list[Replica], bytes]:
        request = call.request
        try:
            envelope = await self._envelopes.read(request, call.upload)
        except GatewayError:
            if len(self._fleet.services) > 1 or self._fleet.find(None).is_tail:
                raise
            envelope = Envelope()  # with one model there is no wrong one
        name = envelope.model or ("?" in call.target and request.query.get("model")) or None
        service = self._fleet.find(name)
        replicas = None
        if response := _response_id(call, envelope):
            services = {service.name: service} if name else self._fleet.services
            candidates = [replica for each in services.values() for replica in each.replicas]
            subrequest = Subrequest(self._session, access, request)
            if home := await self.responses.locate(response, candidates, subrequest):
                service, replicas = services[home.model], [home]
        call.model = service.name
        call.note = _note(request, service, envelope)
        if service.is_tail:
            refuse_draft_priority(request, envelope)
        prefix = envelope.prefix if len(service.replicas) > 1 else b""
        return service, replicas or service.usable(), prefix

    async def _forward(
        self,
        call: Call,
        access: Access,
        service: Service,
        replicas: list[Replica],
        prefix: bytes,
        shared_headers: bytes,
    ) -> Written:
        request = call.request
        generates = call.route.kind is Kind.GENERATION and request.method in ("POST", "PUT")
        drafts = generates and _is_chosen(request, service)
        if drafts and service.config.shadow:
            drafts = False
            body = call.upload.start(MAX_TAPPED + 1)
            call.tap = self._shadows.tap(service.name, call.route.label, body)
        shared_headers += headers.lines(access.credentials(request, call.route, service.config.key))
        if request.body_exists or "Content-Length" in request.headers:
            shared_headers += b"Content-Length: %d\r\n" % call.upload.size
        for attempt in range(min(len(replicas), MAX_REPLICAS_TRIED)):
            if attempt:
                self.metrics.retries.labels(service.name).inc()
            replica = call.replica = service.balancer.choose(replicas, prefix)
            url = replica.endpoint.url
            tag = self._manager.tag(service.name, url) if drafts else None
            if generates:
                call.arm = "drafts" if tag else "plain"
            head = b"%b %b%b%b%b%b\r\n" % (
                request.method.encode(),
                replica.prefix,
                call.target.encode(errors="surrogateescape"),
                replica.host_line,
                shared_headers,
                f"{TAG_HEADER}: {tag}\r\n".encode() if tag else b"",
            )
            if tag:
                call.detach = self._manager.attach(service.name, url, tag, call.note)
            if generates and (tail_queue := self._manager.tail_queues.get(url)):
                call.native = tail_queue, tail_queue.native_arrives()
            if await self._send(call, replica, head):
                return Written(call.keep_alive and call.outcome is Outcome.WHOLE)
            replicas = [other for other in replicas if other is not replica]
        message = f"no engine of the model {service.name!r} can be reached"
        raise GatewayError(503, "engine_unavailable", message)

    async def _send(self, call: Call, replica: Replica, head: bytes) -> bool:
        """False if the engine cannot have started, so that another may be tried."""
        replica.in_flight += 1
        replica.requests += 1
        try:
            outcome = Outcome.UNSENT
            if upstream := replica.pool.reuse():
                outcome = await Relay(call, replica, upstream).run(head)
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
                outcome = await Relay(call, replica, upstream).run(head)
        finally:
            replica.in_flight -= 1
            call.left_engine()
        if outcome is Outcome.UNANSWERED:
            raise GatewayError(502, "engine_failed", f"no answer: {call.problem}")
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
            for service in self._fleet.services.values():
                for each in service.replicas:
                    each.pool.trim(0)
            await asyncio.sleep(pause)
        return await replica.pool.connect()

    def _account(self, call: Call) -> None:
        if call.meter:
            call.meter.end(call.outcome is Outcome.WHOLE)
        if call.tap:
            call.tap.end(call.outcome is Outcome.WHOLE)
        call.watch = None  # may be a method of the call, and so a cycle
        self.metrics.requests(call.model, call.route.label, call.status).inc()
        if call.outcome is Outcome.CUT:
            self.metrics.cuts.labels(call.model).inc()
        if call.outcome in (Outcome.CUT, Outcome.UNANSWERED):
            logger.warning("%s", call.problem, extra=_fields(call))
        if access_log.isEnabledFor(logging.INFO):
            access_log.info("request", extra=_fields(call))


def _shed(call: Call, lack: str) -> web.Response:
    """Closes the connection too, which gives its descriptor back."""
    error = GatewayError(503, "gateway_overloaded", f"the gateway is overloaded: {lack}")
    call.status = error.status
    response = error.response(call.path)
    response.force_close()
    return response


def _response_id(call: Call, envelope: Envelope) -> str | None:
    if call.route.kind is Kind.FOLLOW_UP:
        return call.route.subject
    return envelope.previous_response if call.route.label.startswith("/v1/responses") else None


def _note(request: web.BaseRequest, service: Service, envelope: Envelope) -> Note | None:
    if service.config.lookup == "tenant":
        keys = repr([request.headers.get(name) for name in ("Authorization", "x-api-key")])
        return Note(envelope.prediction, blake2b(keys.encode(), digest_size=16).digest())
    return Note(envelope.prediction) if envelope.prediction else None


def _is_chosen(request: web.BaseRequest, service: Service) -> bool:
    """For drafts, or in shadow mode to be replayed."""
    switch = request.headers.get("x-spectre", "on").lower()
    if switch not in ("on", "off"):
        raise GatewayError(400, "invalid_header", "the header x-spectre takes `on` or `off`")
    model = service.config
    return (
        switch == "on" and model.is_target and random.random() < (model.shadow or model.speculate)
    )


def _fields(call: Call) -> dict[str, object]:
    """Without the query and the body, which may hold a prompt or a key."""
    request = call.request
    fields = {
        "method": request.method,
        "path": call.path[:200],
        "status": call.status,
        "seconds": round(monotonic() - call.start, 6),
        "client": request.remote,
        "model": call.model,
        "replica": call.replica and call.replica.endpoint.url,
        "arm": call.arm,
        "outcome": call.outcome and call.outcome.name.lower(),
        "request_id": request.headers.get("X-Request-Id", "")[:200],
        "traceparent": request.headers.get("traceparent", "")[:200],
    }
    return {key: value for key, value in fields.items() if value not in (None, "")}
