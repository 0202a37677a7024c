"""Connections to one engine: no limit on their number, no timeout on an answer, no cookies."""

import asyncio
import contextlib
import fcntl
import socket
import termios
import time
from typing import Protocol, cast

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Address

CONNECT_SECONDS = 5.0
IDLE_SECONDS = 2.0  # engines close an idle connection after 5
_MAX_IDLE = 512
# A host that vanishes in mid-answer is given up after a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Receiver(Protocol):
    def engine_sent(self, data: bytes) -> None: ...
    def engine_closed(self, clean: bool, unread: bool) -> None: ...
    def engine_congested(self, congested: bool) -> None: ...


class Upstream(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.receiver: Receiver | None = None
        self.idle_since = 0.0  # 0 until it has served a request

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        with contextlib.suppress(OSError):
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def data_received(self, data: bytes) -> None:
        if self.receiver:
            self.receiver.engine_sent(data)
        else:
            self.transport.abort()

    def eof_received(self) -> None:
        if self.receiver:
            self.receiver.engine_closed(clean=True, unread=self._unacknowledged())

    def connection_lost(self, exc: Exception | None) -> None:
        if self.receiver:
            # A socket that is closed with input left unread answers with a reset.
            reset = isinstance(exc, ConnectionResetError | BrokenPipeError)
            self.receiver.engine_closed(clean=exc is None, unread=reset)

    def pause_writing(self) -> None:
        if self.receiver:
            self.receiver.engine_congested(True)

    def resume_writing(self) -> None:
        if self.receiver:
            self.receiver.engine_congested(False)

    def _unacknowledged(self) -> bool:
        """Whether the engine closed before all of the request had reached it."""
        try:
            sock = self.transport.get_extra_info("socket")
            if sock is None:
                return False
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                return True
            return any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
        except (OSError, ValueError):
            return False


class Pool:
    def __init__(self, address: Address, endpoint: Endpoint) -> None:
        self._address = address
        self._tls = endpoint.ssl if endpoint.url.startswith("https:") else None
        self._hostname = (endpoint.server_hostname or address.host) if self._tls else None
        self._idle: list[Upstream] = []  # oldest first
        self._closed = False

    def reuse(self) -> Upstream | None:
        while self._idle:
            upstream = self._idle.pop()
            fresh = time.monotonic() - upstream.idle_since < IDLE_SECONDS
            if fresh and not upstream.transport.is_closing():
                return upstream
            upstream.transport.close()
        return None

    async def connect(self) -> Upstream:
        """Raises OSError, which includes a timeout and a refused certificate."""
        async with asyncio.timeout(CONNECT_SECONDS):
            _, upstream = await asyncio.get_running_loop().create_connection(
                Upstream,
                self._address.host,
                self._address.port,
                ssl=self._tls,
                server_hostname=self._hostname,
            )
        if upstream.transport.is_closing():
            raise ConnectionResetError("closed at once")
        return upstream

    def release(self, upstream: Upstream) -> None:
        if self._closed or len(self._idle) >= _MAX_IDLE:
            upstream.transport.close()
        else:
            upstream.idle_since = time.monotonic()
            self._idle.append(upstream)

    def trim(self, age: float = IDLE_SECONDS) -> None:
        while self._idle and time.monotonic() - self._idle[0].idle_since >= age:
            self._idle.pop(0).transport.close()

    def close(self) -> None:
        self._closed = True
        self.trim(0)
