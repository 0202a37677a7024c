"""Owns one worker's shadowed models, and keeps them in step with the config."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry

from spectre.gateway.runtime.manager import ShadowTarget, SpeculationManager
from spectre.gateway.shadow.limits import MAX_BYTES, Reason
from spectre.gateway.shadow.measures import TargetTimes
from spectre.gateway.shadow.metrics import ShadowMetrics
from spectre.gateway.shadow.model import ShadowedModel
from spectre.gateway.shadow.tap import Tap
from spectre.gateway.shadow.tokens import TokenizerSource


class ShadowManager:
    def __init__(self, manager: SpeculationManager, registry: CollectorRegistry | None) -> None:
        self._manager = manager
        self._metrics = ShadowMetrics(registry)
        self._shadows: dict[str, ShadowedModel] = {}
        self._simulating = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        manager.tail_changed = self._tail_changed

    def configure(self, replicas: Iterable[ShadowTarget]) -> None:
        """Call it right after the speculation manager has been given the same replicas."""
        wanted: dict[str, list[ShadowTarget]] = {}
        for replica in replicas:
            wanted.setdefault(replica.model, []).append(replica)
        before, self._shadows = self._shadows, {}
        for model, group in wanted.items():
            target = group[0]
            endpoints = tuple(replica.endpoint for replica in group)
            source = TokenizerSource(model, endpoints, target.engine, target.tokenizer)
            if model in before and _is_same_model(before[model].tokens.source, source):
                self._shadows[model] = before.pop(model)
                self._shadows[model].configure(target, source)
            else:
                self._shadows[model] = ShadowedModel(
                    target, source, self._manager, self._metrics, TargetTimes(), self._simulating
                )
        for shadow in before.values():
            for task in shadow.close():
                self._closing.add(task)
                task.add_done_callback(self._closing.discard)

    def tap(self, model: str, route: str, read_body: Callable[[int], bytes]) -> Tap | None:
        shadow = self._shadows.get(model)
        return shadow.tap(route, read_body(MAX_BYTES + 1)) if shadow else None

    def status(self, model: str) -> list[dict[str, Any]] | None:
        """One entry for each replica of each drafter. None if the model is not shadowed."""
        shadow = self._shadows.get(model)
        return shadow.status() if shadow else None

    def skipped(self, model: str) -> dict[Reason, int] | None:
        shadow = self._shadows.get(model)
        return dict(shadow.skipped) if shadow else None

    async def close(self) -> None:
        self.configure(())
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _tail_changed(self, url: str) -> None:
        for shadow in self._shadows.values():
            if any(tail.endpoint.url == url for tail in shadow.target.tails):
                shadow.refresh()


def _is_same_model(old: TokenizerSource, new: TokenizerSource) -> bool:
    """Replicas may come and go, as long as one stays."""
    stays = {each.url for each in old.endpoints} & {each.url for each in new.endpoints}
    return bool(stays) and (old.engine, old.tokenizer) == (new.engine, new.tokenizer)
