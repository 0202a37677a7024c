"""Fills one worker's history, whether or not anybody is looking."""

import asyncio
import time
from collections.abc import Hashable, Iterator

from prometheus_client import Histogram

from spectre.gateway.page import history
from spectre.gateway.page.history import History, model_key, pair_key, slot_at, tail_key
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.speculation.sequence import LOCAL

_Totals = dict[str, float]


class Recorder:
    def __init__(self, metrics: Metrics, manager: SpeculationManager) -> None:
        self.history = History()
        self.slot = slot_at(time.monotonic())
        self._metrics = metrics
        self._manager = manager
        self._totals: dict[Hashable, _Totals] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(history.SLOT_SECONDS - time.monotonic() % history.SLOT_SECONDS)
            self.record()

    def record(self) -> None:
        """What has happened since the last call belongs to the slot in which that was made."""
        add = self.history.add
        slot = self.slot
        for replica in self._manager.target_replicas:
            model, url = replica.target.model, replica.target.endpoint.url
            steps, sources = replica.meter.take_counts()
            add(model_key(model), slot, steps)
            for source, counts in sources.items():
                prefix = "local_" if source == LOCAL else ""  # those are not the gateway's drafts
                add(model_key(model), slot, {prefix + name: n for name, n in counts.items()})
                add(pair_key(model, url, source), slot, counts)
        before, self._totals = self._totals, {}
        for owner, key, totals in self._running_totals():
            self._totals[owner], last = totals, before.get(owner, {})
            add(key, slot, {name: count - last.get(name, 0) for name, count in totals.items()})
        self.slot = slot_at(time.monotonic())
        self.history.forget(self.slot)

    def _running_totals(self) -> Iterator[tuple[Hashable, str, _Totals]]:
        for (model, arm), latencies in self._metrics.arms.items():
            streams, seconds = _count_and_sum(latencies.per_token)
            totals = {f"{arm}_streams": streams, f"{arm}_token_seconds": seconds}
            totals[f"{arm}_answers"] = _count_and_sum(latencies.request)[0]
            yield (model, arm), model_key(model), totals
        for url, tail_queue in self._manager.tail_queues.items():
            tail_queue.status()  # brings its account up to now
            account = tail_queue.scheduler.budget
            totals = {"native": account.native_seconds, "delay": account.delay_seconds}
            yield tail_queue, tail_key(url), totals


def _count_and_sum(histogram: Histogram) -> tuple[float, float]:
    [family] = histogram.collect()
    values = {sample.name.removeprefix(family.name): sample.value for sample in family.samples}
    return values["_count"], values["_sum"]
