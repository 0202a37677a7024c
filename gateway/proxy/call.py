"""All that the proxy knows about one request."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, cast

from aiohttp import web

from spectre.gateway.proxy.budget import Budget, Upload
from spectre.gateway.proxy.client import Client
from spectre.gateway.proxy.meter import Meter
from spectre.gateway.proxy.relay import Outcome
from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.routes import Route
from spectre.gateway.proxy.wire import Head
from spectre.gateway.runtime.request_hints import Note
from spectre.gateway.runtime.tail_queue import TailQueue
from spectre.gateway.shadow.tap import Tap
from spectre.gateway.speculation.lending.slowdown_budget import NativeRequest

if TYPE_CHECKING:
    from spectre.gateway.proxy.handler import Proxy

CLIENT_LEFT = 499  # nginx's status for a client that left before any answer
_REFUSED = Route("other")
_ID_WINDOW = 2048  # bytes at the start of an answer, where a response has its id


class Call:
    def __init__(self, proxy: "Proxy", request: web.BaseRequest) -> None:
        self._proxy = proxy
        self._opening = b""
        self.start = monotonic()
        self.request = request
        self.client = cast(Client, request.protocol)
        self.budget: Budget = proxy.budget
        self.upload = Upload(proxy.budget)
        self.keep_alive = request.keep_alive
        target = request.raw_path
        self.target = target if target.startswith("/") else request.rel_url.raw_path_qs
        self.path = self.target.partition("?")[0]
        self.route = _REFUSED
        self.model = ""
        self.arm: str | None = None
        self.replica: Replica | None = None
        self.status = CLIENT_LEFT
        self.outcome: Outcome | None = None
        self.problem = "the engine closed the connection"  # if the outcome is a failure
        self.meter: Meter | None = None
        self.watch: Callable[[bytes], None] | None = None  # sees the answer's content
        self.tap: Tap | None = None  # if shadow mode has sampled it
        self.note: Note | None = None
        self.detach: Callable[[], object] | None = None  # the note, from the request's tag
        self.native: tuple[TailQueue, NativeRequest] | None = None  # while it runs on a tail

    def left_engine(self) -> None:
        if self.native:
            self.native[0].native_leaves(self.native[1])
        if self.detach:
            self.detach()
        self.native = self.detach = None

    def answered(self, head: Head, replica: Replica) -> None:
        self.status = head.status
        self.upload.release()
        self.note = None
        self.keep_alive = self.keep_alive and self._proxy.keeps_alive()
        if self.arm and head.status == 200:
            latencies = self._proxy.metrics.latencies(self.model, self.arm)
            on_token = self.native and partial(self.native[0].native_answers, self.native[1])
            self.meter = Meter(latencies, self.route.label, self.start, on_token)
            self.meter.begin(head.content_type)
            if self.tap:
                self.tap.begin(head.content_type)
            stored = self.route.label == "/v1/responses"
            self.watch = self._watch_for_id if stored else self._usual_watch()

    def _usual_watch(self) -> Callable[[bytes], None]:
        assert self.meter
        return self._watch_and_tap if self.tap else self.meter.saw

    def _watch_and_tap(self, content: bytes) -> None:
        assert self.meter and self.tap and self.replica
        self.meter.saw(content)
        self.tap.saw(content, self.replica.in_flight)

    def _watch_for_id(self, content: bytes) -> None:
        assert self.replica
        self._usual_watch()(content)
        self._opening += content[:_ID_WINDOW]
        found = self._proxy.responses.remember(self._opening, self.replica)
        if found or len(self._opening) >= _ID_WINDOW:
            self._opening, self.watch = b"", self._usual_watch()
