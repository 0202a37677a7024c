"""Which replicas should get drafts and which can, as the gauge `spectre_drafting`."""

import math
from collections.abc import Iterable

from prometheus_client import Gauge

from .feeder import Feeder
from .proxy.fleet import Service


class Roster:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._expected: dict[str, dict[str, Feeder | None]] = {}  # by model and URL

    def expect(self, services: Iterable[Service]) -> None:
        """Before the feeders are configured, each of which then reports."""
        before = self._expected
        self._expected = {
            service.name: dict.fromkeys(replica.endpoint.url for replica in service.replicas)
            for service in services
            if service.config.is_target and service.config.speculate > 0
        }
        for model in before.keys() - self._expected.keys():
            self._gauge.labels(model).set(math.nan)  # workers cannot take a series back
        for model, replicas in self._expected.items():
            if not replicas:
                self._gauge.labels(model).set(0)

    def report(self, feeder: Feeder) -> None:
        model, url = feeder.target.model, feeder.target.endpoint.url
        replicas = self._expected.get(model, {})
        if url in replicas:
            replicas[url] = replicas[url] or feeder  # one that was replaced reports as it ends
            if all(replicas.values()):
                self._gauge.labels(model).set(all(each.fed for each in self.feeders(model)))

    def feeders(self, model: str) -> list[Feeder]:
        return [feeder for feeder in self._expected.get(model, {}).values() if feeder]
