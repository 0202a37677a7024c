"""Counts the draft requests of ours that may appear in SGLang's reported load.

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
    visible: bool


class VisibleDraftCalls:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps or COUNT_STEPS
        self._calls: set[_Call] = set()
        self._peak = 0  # since the last poll

    @contextlib.contextmanager
    def call(self, requests: int, tokens: int) -> Iterator[None]:
        for earlier in self._calls:
            earlier.visible = True
        self._calls.add(call := _Call(requests, tokens > self._steps))
        self._peak = max(self._peak, self._visible_requests())
        try:
            yield
        finally:
            self._calls.remove(call)

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self._visible_requests()
        return peak

    def _visible_requests(self) -> int:
        return sum(call.requests for call in self._calls if call.visible)
