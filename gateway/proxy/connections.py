"""Keeps the clients' connections few enough that each can have one to an engine."""

import resource
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

RESERVED_DESCRIPTORS = 32  # the process's own, and those of links, health checks and refusals
_REFUSALS = 8  # connections beyond the capacity, so that a client who does not fit is told so


class Connection(Protocol):
    def is_idle(self) -> bool: ...
    def force_close(self) -> None: ...


def _capacity() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max((limit - RESERVED_DESCRIPTORS) // 2, 1)


class Connections:
    def __init__(self) -> None:
        self.capacity = _capacity()  # in open requests
        self.over_capacity = False  # while it is, no connection is kept alive
        self._open: set[Connection] = set()
        # The longest idle first. One may have begun another request since it was put here.
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self._waiting: list[Callable[[], None]] = []

    def is_full(self) -> bool:
        return len(self._open) >= self.capacity + _REFUSALS

    def call_with_room(self, callback: Callable[[], None]) -> None:
        self._waiting.append(callback)

    def opened(self, connection: Connection) -> None:
        self.capacity = _capacity()  # `prlimit` changes that of a running process
        self._open.add(connection)
        self.trim()

    def mark_idle(self, connection: Connection) -> None:
        if connection in self._open:
            self._idle[connection] = None
            self._idle.move_to_end(connection)

    def closed(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)
        self.over_capacity = len(self._open) > self.capacity
        while self._waiting and not self.is_full():
            self._waiting.pop()()

    def trim(self) -> None:
        self.close_idle(len(self._open) - self.capacity)
        self.over_capacity = len(self._open) > self.capacity

    def close_idle(self, count: int) -> None:
        while count > 0 and self._idle:
            connection, _ = self._idle.popitem(last=False)
            if connection.is_idle():
                connection.force_close()
                self.closed(connection)
                count -= 1
