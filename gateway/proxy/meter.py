"""Times one generated answer from its bytes, without parsing its events."""

import re
from collections.abc import Callable
from time import monotonic

from spectre.gateway.proxy.metrics import Latencies

_STREAMS = (b"text/event-stream", b"application/x-ndjson")
# These two announce an answer before the model has run.
_FIRST_TOKEN = {"/v1/messages": b"content_block_delta", "/v1/responses": b".delta"}
_TOKENS = re.compile(rb'"(?:completion_tokens|output_tokens|eval_count)": ?([0-9]{1,9})')
_TAIL = 1024  # bytes of each of the last three reads, where a stream reports its usage


class LatencyMeter:
    def __init__(
        self, latencies: Latencies, route: str, start: float, on_token: Callable[[], None] | None
    ) -> None:
        self._on_token = on_token
        self._latencies = latencies
        self._marker = _FIRST_TOKEN.get(route, b"")
        self._start = start
        self._streams = False
        self._first = self._last = 0.0
        self._tail = (b"", b"", b"")

    def on_head(self, content_type: bytes) -> None:
        self._streams = content_type.startswith(_STREAMS)

    def on_content(self, content: bytes) -> None:
        if not self._streams or content[0] == 58:  # ":" starts a keep-alive comment
            return
        now = monotonic()
        if self._first:
            if not content.startswith(b"data: [DONE]"):
                self._latencies.inter_token.observe(now - self._last)
        elif self._marker in content:
            self._first = now
            self._latencies.first_token.observe(now - self._start)
        if self._first and self._on_token:
            self._on_token()
        self._last = now
        self._tail = (self._tail[1], self._tail[2], content[-_TAIL:])

    def on_end(self, whole: bool) -> None:
        # Many clients hang up at [DONE], just before the stream's last byte.
        if not whole and b"data: [DONE]" not in self._tail[2]:
            return
        self._latencies.request.observe(monotonic() - self._start)
        counts = _TOKENS.findall(b"".join(self._tail)) if self._first else ()
        if counts and (tokens := int(counts[-1])) > 1:
            self._latencies.per_token.observe((self._last - self._first) / (tokens - 1))
