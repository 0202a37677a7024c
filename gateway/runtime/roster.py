"""Each model's target replicas, and whether all of them get drafts: `spectre_drafting`."""

import math
from collections.abc import Iterable, Mapping

from prometheus_client import Gauge

from spectre.gateway.runtime.target_replica import TargetReplica


class Roster:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._replicas: dict[str, dict[str, TargetReplica | None]] = {}  # by model and URL
        self._gauged: set[str] = set()

    def expect(self, urls: Mapping[str, Iterable[str]], speculating: set[str]) -> None:
        """Before the replicas are configured, each of which then reports."""
        self._replicas = {model: dict.fromkeys(each) for model, each in urls.items()}
        before, self._gauged = self._gauged, speculating
        for model in before - self._gauged:
            self._gauge.labels(model).set(math.nan)  # workers cannot take a series back
        for model in self._gauged:
            if not self._replicas[model]:
                self._gauge.labels(model).set(0)

    def report(self, replica: TargetReplica) -> None:
        model, url = replica.target.model, replica.target.endpoint.url
        replicas = self._replicas.get(model, {})
        if url in replicas:
            replicas[url] = replicas[url] or replica  # one that was replaced reports as it ends
            if model in self._gauged and all(replicas.values()):
                self._gauge.labels(model).set(all(each.fed for each in self.target_replicas(model)))

    def target_replicas(self, model: str) -> list[TargetReplica]:
        return [replica for replica in self._replicas.get(model, {}).values() if replica]
