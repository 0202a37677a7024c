"""The proxy's metrics. No label's value comes from a request: models are the config's names and
routes are a fixed list."""

import asyncio
import os
from functools import cache
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
    multiprocess,
)

from spectre.gateway.failures import tasks

# SGLang's buckets, so that its panels and ours compare, with finer ones for a fast first token.
_FIRST_TOKEN = (0.02, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80)
_FIRST_TOKEN_BUCKETS = (*_FIRST_TOKEN, 100, 200, 400)
_REQUEST_BUCKETS = (*_FIRST_TOKEN_BUCKETS[4:], 600, 1200, 1800, 2400)
_TOKEN = (0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.06, 0.08)
_TOKEN_BUCKETS = (*_TOKEN, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8)


class Latencies(NamedTuple):
    first_token: Histogram
    inter_token: Histogram
    per_token: Histogram
    request: Histogram


class DeferredGauge:
    """A gauge that changes with every request. A write takes microseconds, so writes are put
    off, and other workers see it up to `LAG_SECONDS` late."""

    LAG_SECONDS = 0.1

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._value = 0
        self._due = False

    def set(self, value: int) -> None:
        self._value = value
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(self.LAG_SECONDS, self.write)

    def write(self) -> None:
        self._due = False
        self._gauge.set(self._value)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        registry.register(tasks.FAILURES)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"spectre_{name}_total", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            labels = ("model", "arm")
            return Histogram(f"spectre_{name}", text, labels, registry=registry, buckets=buckets)

        def total(name: str, text: str) -> DeferredGauge:
            name = f"spectre_{name}"
            return DeferredGauge(Gauge(name, text, registry=registry, multiprocess_mode="livesum"))

        def least(name: str, text: str, *labels: str) -> Gauge:
            name = f"spectre_{name}"
            return Gauge(name, text, labels, registry=registry, multiprocess_mode="livemin")

        requests = counter("requests", "Finished requests.", "model", "route", "status")
        self.retries = counter("retries", "Requests that no engine got, sent again.", "model")
        self.cuts = counter("answers_cut", "Answers that the engine broke off.", "model")
        self.ejections = counter("ejections", "Times that a replica became unhealthy.", "model")
        self.reloads = counter("config_reloads", "Reloads of the config.", "result")
        self.in_flight = total("requests_in_flight", "Open requests.")
        self.buffered = total("buffered_bytes", "Bytes held for requests and slow readers.")
        self.replicas = least("replicas", "Known replicas.", "model")
        self.healthy = least("replicas_healthy", "Replicas that pass their health check.", "model")
        self.config_valid = least("config_valid", "0 while the config file is refused.")
        latencies = (
            histogram("time_to_first_token_seconds", "Of streams.", _FIRST_TOKEN_BUCKETS),
            histogram("inter_token_latency_seconds", "Between a stream's events.", _TOKEN_BUCKETS),
            histogram(
                "time_per_output_token_seconds",
                "Mean after the first token, of each stream that reports its usage.",
                _TOKEN_BUCKETS,
            ),
            histogram("e2e_request_latency_seconds", "Of whole answers.", _REQUEST_BUCKETS),
        )

        # labels() takes a lock and several microseconds.
        @cache
        def latencies_of(model: str, arm: str) -> Latencies:
            self.arms[model, arm] = Latencies(*(family.labels(model, arm) for family in latencies))
            return self.arms[model, arm]

        self.arms: dict[tuple[str, str], Latencies] = {}  # those that have had a request
        self.requests = cache(requests.labels)
        self.latencies = latencies_of

    def render(self) -> bytes:
        self.in_flight.write()
        self.buffered.write()
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self.registry)
        all_workers = CollectorRegistry()
        multiprocess.MultiProcessCollector(all_workers)  # type: ignore[no-untyped-call]
        return generate_latest(all_workers)
