"""A client's connection: aiohttp reads the requests, and a relay writes the answers."""

import asyncio
import contextlib
import logging
import socket
import struct
from typing import Any, Protocol

import aiohttp
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from spectre.gateway.config.schema import ConfigError
from spectre.gateway.failures.shortage import shortage
from spectre.gateway.proxy.connections import Connections
from spectre.gateway.proxy.errors import GatewayError, headers_too_large

logger = logging.getLogger("spectre.proxy")

STALL_SECONDS = 600.0  # for a client that reads nothing
_IDLE_SECONDS = 3630.0  # longer than any load balancer's, so that it always closes first
_LINGER_SECONDS = 1.0
_READ_AHEAD = 32 << 10  # aiohttp stops reading an upload at twice this, until it is taken
_GRACE_SECONDS = 1.0  # a new or a refused connection counts as idle only after this
# What `Client` and a relay need of aiohttp's handler beyond its documented interface: whether a
# request's head is complete, and a WebSocket's bytes unparsed.
_INTERNALS = ("_request_count", "set_parser", "handle_error", "log_exception", "force_close")


def check_aiohttp() -> None:
    if missing := [name for name in _INTERNALS if not hasattr(web.RequestHandler, name)]:
        raise ConfigError(
            f"aiohttp {aiohttp.__version__} has no RequestHandler.{missing[0]}, which the gateway"
            " needs: install aiohttp 3.14, or a later spectre-gateway"
        )


class Sender(Protocol):
    def client_congested(self, congested: bool) -> None: ...
    def client_closed(self) -> None: ...


class Client(web.RequestHandler):
    def __init__(self, server: web.Server, max_head: int, connections: Connections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=max_head,
            max_field_size=max_head,
            max_headers=256,
            read_bufsize=_READ_AHEAD,
        )
        self.sender: Sender | None = None
        self.congested = False
        self._answered = 0  # requests that were read to their end and answered
        self._connections = connections
        self.handshake: asyncio.Task[None] | None = None  # until the connection is made
        self._grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end_grace)
        self._lingers = False
        self._max_head = max_head
        self._head_size = 0
        self._refused = False
        self._stall: asyncio.TimerHandle | None = None

    def is_idle(self) -> bool:
        return self._lingers or self._request_count == self._answered

    def answered(self) -> None:
        self._answered += 1
        self._connections.mark_idle(self)

    def refused_upload(self) -> None:
        """aiohttp reads on for 10 s, so that the answer is not lost. Others may need the room."""
        self._grace.cancel()
        self._grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end_grace, True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.handshake = None
        super().connection_made(transport)

    def force_close(self) -> None:
        if self.handshake:
            self.handshake.cancel()
        super().force_close()

    def _end_grace(self, lingers: bool = False) -> None:
        self._lingers = lingers
        if lingers or not self._request_count:
            self._connections.mark_idle(self)
            self._connections.trim()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        super().data_received(data)
        # aiohttp bounds each header line but not their sum. Between requests, all is head.
        is_head = self._request_count == self._answered
        self._head_size = self._head_size + len(data) if is_head else 0
        if self._head_size > self._max_head:
            self._refuse_head()

    def _refuse_head(self) -> None:
        self._refused = True
        if self.transport:
            body = headers_too_large(self._max_head).body()
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            # Closing while the client still writes would reset the connection, and lose this.
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.force_close)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, LineTooLong) or "Too many headers" in (message or ""):
            error = headers_too_large(self._max_head)
        elif status == 400:
            reason = (message or "").split("\n")[0].rstrip(":")[:100]
            error = GatewayError(400, "invalid_http", f"the request is not valid HTTP: {reason}")
        else:
            logger.error("a request failed inside the gateway", exc_info=exc)
            error = GatewayError(500, "internal_error", "the gateway failed; its log says why")
        response = error.response(request.path)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kw: Any) -> None:
        """aiohttp reads on in a refused upload, and would log its failure a second time."""
        if not shortage(kw.get("exc_info")):
            super().log_exception(*args, **kw)

    def eof_received(self) -> None:
        if self.sender:
            self.reset()  # a plain close would wait for unsent bytes, and the engine with it

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.closed(self)
        for timer in (self._stall, self._grace):
            if timer:
                timer.cancel()
        if self.sender:
            self.sender.client_closed()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.congested = True
        self._stall = asyncio.get_running_loop().call_later(STALL_SECONDS, self.reset)
        if self.sender:
            self.sender.client_congested(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.congested = False
        if self._stall:
            self._stall.cancel()
        if self.sender:
            self.sender.client_congested(False)

    def reset(self) -> None:
        """Ends the connection so that it cannot be taken for the end of an answer."""
        if self.transport:
            with contextlib.suppress(OSError):
                if sock := self.transport.get_extra_info("socket"):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()


class RelayedResponse(web.StreamResponse):
    """Tells aiohttp that the answer has gone out already."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._reusable = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._reusable

    def force_close(self) -> None:
        self._reusable = False

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass
