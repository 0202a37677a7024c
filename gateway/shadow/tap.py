"""Listens to one sampled answer, after its bytes have gone to the client."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.events import AnswerReader
from spectre.gateway.shadow.limits import MAX_BYTES, MAX_TOKENS, Skip


@dataclass
class Timing:
    """When one answer's tokens came."""

    # Seconds between two events that had tokens, by the requests in flight.
    gaps: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    events: int = 0
    first_token: float | None = None  # seconds, of a stream that has more than tool calls
    seconds: float = 0.0
    in_flight: int = 1  # when its last bytes came


class Tap:
    """Shadow mode's `AnswerObserver`. It parses and times the answer, then calls `ended`."""

    def __init__(self, route: str, request: bytes, ended: Callable[["Tap"], None]) -> None:
        self.route = route
        self.request = request
        self._reader = AnswerReader()
        self.answer = self._reader.answer
        self.timing = Timing()
        self.skip: Skip | None = Skip("failed")  # until an engine begins to answer
        self._ended = ended
        self._start = self._last = monotonic()
        self._streams = False
        self._pending = bytearray()

    def on_head(self, content_type: bytes) -> None:
        self.skip = None
        self._streams = content_type.startswith(b"text/event-stream")

    def on_content(self, content: bytes, in_flight: int) -> None:
        if self.skip or self.answer.full:
            return
        self._pending += content
        if len(self._pending) > MAX_BYTES:
            self.skip = Skip("too_large")
            self._pending = bytearray()
        elif self._streams and b"\n" in content:
            *lines, rest = bytes(self._pending).split(b"\n")
            self._pending = bytearray(rest)
            try:
                self._time(sum(map(self._reader.read_line, lines)), in_flight)
            except Skip as skip:
                self.skip = Skip(skip.reason)  # with no traceback, which holds the text
        self.timing.in_flight = in_flight
        self.timing.seconds = monotonic() - self._start

    def on_end(self, whole: bool) -> None:
        # Many clients hang up at a stream's last event, before its last byte.
        if not (self.skip or whole or self.answer.finished or self.answer.full):
            self.skip = Skip("failed")
        self._ended(self)

    def read(self) -> Answer:
        """A whole answer is parsed only here, off the request's own path."""
        if not self._streams:
            self._reader.read(bytes(self._pending))
        return self.answer

    def _time(self, events: int, in_flight: int) -> None:
        if not events:
            return
        timing, now = self.timing, monotonic()
        if timing.first_token is None:
            timing.first_token = now - self._start
        elif in_flight == timing.in_flight and timing.events < MAX_TOKENS:
            timing.gaps[in_flight].append((now - self._last) / events)
        timing.events += events
        self._last = now
