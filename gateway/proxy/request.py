"""One client's request: its route, its replica, who observes its answer, and how it ended."""

from collections.abc import Callable
from enum import Enum, auto
from time import monotonic
from typing import cast

from aiohttp import web

from spectre.gateway.proxy.budget import Budget, Upload
from spectre.gateway.proxy.client import Client
from spectre.gateway.proxy.hooks import NO_HINTS, AnswerObserver, Attempt
from spectre.gateway.proxy.meter import LatencyMeter
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.responses import ResponseLocator
from spectre.gateway.proxy.routes import Route
from spectre.gateway.proxy.wire import Head

CLIENT_LEFT = 499  # nginx's status for a client that left before any answer
_REFUSED = Route("other")
_ID_WINDOW = 2048  # bytes at the start of an answer, where a response has its id


class Outcome(Enum):
    WHOLE = auto()
    UNSENT = auto()  # the engine cannot have started
    UNANSWERED = auto()  # it may have; the client has been sent nothing
    CUT = auto()  # the client has been sent a part
    ABANDONED = auto()  # by the client


class ProxiedRequest:
    def __init__(
        self,
        request: web.BaseRequest,
        budget: Budget,
        metrics: Metrics,
        responses: ResponseLocator,
        keeps_alive: Callable[[], bool],
    ) -> None:
        self._metrics = metrics
        self._responses = responses
        self._keeps_alive = keeps_alive
        self._opening = b""
        self.start = monotonic()
        self.request = request
        self.client = cast(Client, request.protocol)
        self.budget = budget
        self.upload = Upload(budget)
        self.keep_alive = request.keep_alive
        target = request.raw_path
        self.target = target if target.startswith("/") else request.rel_url.raw_path_qs
        self.path = self.target.partition("?")[0]
        self.route = _REFUSED
        self.model = ""
        self.arm: str | None = None  # of a generation request: "drafts" or "plain"
        self.replica: Replica | None = None
        self.status = CLIENT_LEFT
        self.outcome: Outcome | None = None
        self.problem = "the engine closed the connection"  # if the outcome is a failure
        self.meter: LatencyMeter | None = None
        self.on_content: Callable[[bytes], None] | None = None
        self.hints = NO_HINTS
        self.attempt: Attempt | None = None
        self.observer: AnswerObserver | None = None

    def on_head(self, head: Head) -> None:
        """An engine has begun to answer, so there will be no further attempt."""
        self.status = head.status
        self.upload.release()
        self.hints = NO_HINTS  # a prediction can be large
        self.keep_alive = self.keep_alive and self._keeps_alive()
        if self.arm and head.status == 200:
            latencies = self._metrics.latencies(self.model, self.arm)
            on_token = self.attempt.on_token if self.attempt else None
            self.meter = LatencyMeter(latencies, self.route.label, self.start, on_token)
            self.meter.on_head(head.content_type)
            if self.observer:
                self.observer.on_head(head.content_type)
            stored = self.route.label == "/v1/responses"
            self.on_content = self._find_response_id if stored else self._content_handler()

    def _content_handler(self) -> Callable[[bytes], None]:
        assert self.meter
        return self._meter_and_observe if self.observer else self.meter.on_content

    def _meter_and_observe(self, content: bytes) -> None:
        assert self.meter and self.observer and self.replica
        self.meter.on_content(content)
        self.observer.on_content(content, self.replica.in_flight)

    def _find_response_id(self, content: bytes) -> None:
        assert self.replica
        self._content_handler()(content)
        self._opening += content[:_ID_WINDOW]
        found = self._responses.remember(self._opening, self.replica)
        if found or len(self._opening) >= _ID_WINDOW:
            self._opening = b""
            self.on_content = self._content_handler()
