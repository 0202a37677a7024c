"""Accepts clients while there is room for them; the others wait in the kernel's backlog.

The event loop's own server cannot pause. It would give every free descriptor to a new client, and
leave none for the engines.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable

from spectre.gateway.failures.shortage import shortage
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.proxy.client import Client
from spectre.gateway.proxy.connections import Connections

_AT_ONCE = 16  # in one turn of the loop
_RETRY_SECONDS = 0.05


class Acceptor:
    def __init__(
        self,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        make_client: Callable[[], Client],
        connections: Connections,
    ) -> None:
        self._sock = sock
        self._tls = tls
        self._make_client = make_client
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._closed = False
        sock.setblocking(False)
        self._resume()

    def close(self) -> None:
        if not self._closed:
            self._pause()
            self._closed = True
            self._sock.close()

    def _pause(self) -> None:
        self._loop.remove_reader(self._sock.fileno())

    def _resume(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_AT_ONCE):
            try:
                accepted, _ = self._sock.accept()
            except OSError as error:  # mostly, that nobody else waits
                if shortage(error):
                    self._connections.close_idle(1)
                    self._pause()
                    self._loop.call_later(_RETRY_SECONDS, self._resume)
                return
            client = self._make_client()
            self._connections.opened(client)
            client.handshake = spawn(self._connect(client, accepted), "accept")
            if self._connections.is_full():
                self._pause()
                self._connections.call_with_room(self._resume)
                return

    async def _connect(self, client: Client, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: client, accepted, ssl=self._tls)
        except (OSError, MemoryError):  # a failed handshake, or a client that has left
            self._connections.closed(client)
