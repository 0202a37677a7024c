"""A client's connection: aiohttp reads the requests, and a relay writes the answers."""

import asyncio
import contextlib
import logging
import socket
import struct
from typing import Protocol

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from spectre.gateway.proxy.errors import GatewayError, headers_too_large

logger = logging.getLogger("spectre.proxy")

STALL_SECONDS = 600.0  # for a client that reads nothing
_IDLE_SECONDS = 3630.0  # longer than any load balancer's, so that it always closes first
_LINGER_SECONDS = 1.0


class Sender(Protocol):
    def client_congested(self, congested: bool) -> None: ...
    def client_closed(self) -> None: ...


class Client(web.RequestHandler):
    def __init__(self, server: web.Server, max_head: int) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=max_head,
            max_field_size=max_head,
            max_headers=256,
        )
        self.sender: Sender | None = None
        self.congested = False
        self.answered = 0  # requests that were read to their end and answered
        self._max_head = max_head
        self._head_size = 0
        self._refused = False
        self._stall: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        super().data_received(data)
        # aiohttp bounds each header line but not their sum. Between requests, all is head.
        between = self._request_count == self.answered
        self._head_size = self._head_size + len(data) if between else 0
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

    def eof_received(self) -> None:
        if self.sender:
            self.reset()  # a plain close would wait for unsent bytes, and the engine with it

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._stall:
            self._stall.cancel()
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


class Written(web.StreamResponse):
    """Tells aiohttp that the answer has gone out already."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass
