"""Listening sockets. They are bound before anything starts, so that a taken port fails early."""

import os
import socket
from typing import NamedTuple

from spectre.gateway.config.schema import Address, Config, ConfigError

BACKLOG = 4096


class Listeners(NamedTuple):
    """One worker's sockets."""

    main: socket.socket
    status: socket.socket | None

    def close(self) -> None:
        for sock in self:
            if sock:
                sock.close()


def bind(config: Config, workers: int = 1) -> list[Listeners]:
    main = _bind(config.listen, workers)
    status = _bind(config.status_listen, workers) if config.status_listen else [None] * workers
    return [Listeners(*pair) for pair in zip(main, status, strict=True)]


def _bind(address: Address, count: int) -> list[socket.socket]:
    def listen(shared: bool) -> socket.socket:
        return socket.create_server(
            (address.host, address.port),
            family=socket.AF_INET6 if ":" in address.host else socket.AF_INET,
            backlog=BACKLOG,
            reuse_port=shared,
            dualstack_ipv6=address.host == "::",
        )

    try:
        # Alone first: with SO_REUSEPORT we would silently share the port with another gateway.
        first = listen(shared=False)
        if count == 1:
            return [first]
        first.close()
        # A socket each, so that the kernel spreads the connections.
        return [listen(shared=True) for _ in range(count)]
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else str(error)
        raise ConfigError(f"cannot listen on {address}: {reason}") from None
