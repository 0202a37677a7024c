"""What open requests may hold, and reading a body within it."""

import asyncio

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from spectre.gateway.config import Limits
from spectre.gateway.metrics import Metrics
from spectre.gateway.proxy.errors import GatewayError

BODY_SILENCE_SECONDS = 60.0


class Budget:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.requests = 0
        self.buffered = 0
        self._metrics = metrics

    def open(self) -> None:
        if self.requests >= self.limits.requests:
            message = f"the gateway is at its limit of {self.limits.requests} open requests"
            raise GatewayError(429, "too_many_requests", message)
        self.requests += 1
        self._metrics.in_flight.set(self.requests)

    def close(self) -> None:
        self.requests -= 1
        self._metrics.in_flight.set(self.requests)

    def hold(self, size: int) -> None:
        """A negative size gives bytes back."""
        self.buffered += size
        self._metrics.buffered.set(self.buffered)

    def check(self, body: int, more: int) -> None:
        if body > self.limits.body:
            message = f"the request's body is over the gateway's limit of {self.limits.body} bytes"
            raise GatewayError(413, "body_too_large", message)
        if more and self.buffered + more > self.limits.buffered:
            message = f"the gateway is at its limit of {self.limits.buffered} buffered bytes"
            raise GatewayError(429, "too_many_bytes", message)


class Upload:
    """A request's body, held until an engine has begun to answer it."""

    __slots__ = ("_budget", "_held", "data")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held = 0
        self.data = b""

    async def read(self, request: web.BaseRequest) -> None:
        if not request.body_exists:
            return
        if request.headers.get("Transfer-Encoding", "chunked").lower() != "chunked":
            raise GatewayError(501, "invalid_http", "the only Transfer-Encoding is `chunked`")
        content = request.content
        try:
            if content.is_eof():
                self.data = self._count(content.read_nowait())
                return
            # Bytes are counted as they come: a promise of 64 MB must not cost others anything.
            promised = request.content_length or 0
            self._budget.check(promised, promised)
            waits = request.headers.get("Expect", "").lower() == "100-continue"
            if waits and request.version >= HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            received = bytearray()
            while not content.at_eof():
                async with asyncio.timeout(BODY_SILENCE_SECONDS):
                    received += self._count(await content.readany())
            self.data = bytes(received)
        except TimeoutError:
            message = f"no part of the body arrived for {BODY_SILENCE_SECONDS:g} seconds"
            raise GatewayError(408, "body_timeout", message) from None
        except (web.RequestPayloadError, HttpProcessingError, OSError):
            raise GatewayError(400, "invalid_http", "the body is cut short or misframed") from None

    def release(self) -> None:
        if self._held:
            self._budget.hold(-self._held)
            self._held, self.data = 0, b""

    def _count(self, piece: bytes) -> bytes:
        self._budget.check(self._held + len(piece), len(piece))
        self._budget.hold(len(piece))
        self._held += len(piece)
        return piece
