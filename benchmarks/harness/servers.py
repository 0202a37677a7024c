"""Ports for servers that tests and benchmarks start."""

import socket
from collections import deque

MAX_RESERVED = 64  # far more than start at once

_reserved = deque()


def free_port():
    """A port that nothing else is given while its server starts, which may take minutes.

    A socket stays bound to it without listening. So connections are refused, the kernel picks it
    for no other socket, and a server that sets SO_REUSEADDR, as all of ours do, can still bind it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    if len(_reserved) > MAX_RESERVED:
        _reserved.popleft().close()
    return holder.getsockname()[1]
