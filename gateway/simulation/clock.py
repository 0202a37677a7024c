"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._order = itertools.count()  # of events at one time
        self._events: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []

    def later(self, seconds: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until: Callable[[], bool]) -> None:
        while self._events and not until():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
