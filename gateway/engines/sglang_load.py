"""How many of our own draft calls SGLang's load can hold.

It counts its requests at each prefill, without those of that prefill, then every 15 decode steps
and when it falls idle. So a short call never shows, unless another starts while it runs, and to
subtract it anyway would hide one of the tail's own users.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

COUNT_STEPS = 15


@dataclass(eq=False)
class _Call:
    requests: int
    shows: bool


class VisibleDraftCalls:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps or COUNT_STEPS
        self._calls: set[_Call] = set()
        self._most = 0  # since the last look

    @contextlib.contextmanager
    def call(self, requests: int, tokens: int) -> Iterator[None]:
        for earlier in self._calls:
            earlier.shows = True
        self._calls.add(call := _Call(requests, tokens > self._steps))
        self._most = max(self._most, self._now())
        try:
            yield
        finally:
            self._calls.remove(call)

    def look(self) -> int:
        most, self._most = self._most, self._now()
        return most

    def _now(self) -> int:
        return sum(call.requests for call in self._calls if call.shows)
