"""Owns one worker's shadowed models, and keeps them in step with the config."""

import asyncio
from collections.abc import Callable, Iterable

from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.runtime.target_replica import Target
from spectre.gateway.shadow.limits import MAX_BYTES
from spectre.gateway.shadow.measures import TargetTimes
from spectre.gateway.shadow.model import ShadowedModel
from spectre.gateway.shadow.tap import Tap
from spectre.gateway.shadow.tokens import TokenizerSource


class ShadowManager:
    def __init__(self, manager: SpeculationManager) -> None:
        self._manager = manager
        self.models: dict[str, ShadowedModel] = {}
        self._simulating = asyncio.Lock()
        manager.tail_changed = self._tail_changed

    def configure(self, replicas: Iterable[Target]) -> None:
        """Call it right after the speculation manager has been given the same replicas."""
        wanted: dict[str, list[Target]] = {}
        for replica in replicas:
            wanted.setdefault(replica.model, []).append(replica)
        before, self.models = self.models, {}
        for model, group in wanted.items():
            target = group[0]
            endpoints = tuple(replica.endpoint for replica in group)
            source = TokenizerSource(model, endpoints, target.engine, target.tokenizer)
            if model in before and _is_same_model(before[model].tokens.source, source):
                self.models[model] = before.pop(model)
                self.models[model].configure(target, source)
            else:
                self.models[model] = ShadowedModel(
                    target, source, self._manager, TargetTimes(), self._simulating
                )
        for shadow in before.values():
            shadow.close()

    def tap(self, model: str, route: str, read_body: Callable[[int], bytes]) -> Tap | None:
        shadow = self.models.get(model)
        return shadow.tap(route, read_body(MAX_BYTES + 1)) if shadow else None

    def _tail_changed(self, url: str) -> None:
        for shadow in self.models.values():
            if any(tail.endpoint.url == url for tail in shadow.target.tails):
                shadow.refresh()


def _is_same_model(old: TokenizerSource, new: TokenizerSource) -> bool:
    """Replicas may come and go, as long as one stays."""
    stays = {each.url for each in old.endpoints} & {each.url for each in new.endpoints}
    return bool(stays) and (old.engine, old.tokenizer) == (new.engine, new.tokenizer)
