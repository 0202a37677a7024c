"""Finds out which engine a server runs. No probe generates a token.

A passing fault, such as a 429, a 503 or a time-out, never decides a fact for good: it fails the
probe, which is then made again. A refusal cannot be told from a fact, so probes are repeated.
"""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import EngineKind
from spectre.gateway.engines import llama_cpp, ollama, openai, sglang, vllm
from spectre.gateway.engines.base import Drafter, DrafterError, DraftSteps, Engine, Load
from spectre.gateway.engines.http import REFUSALS, Api, KeyRefused

_KNOWN: dict[str, Callable[[Api, str], Awaitable[Engine]]] = {
    "sglang": sglang.probe,
    "llama.cpp": llama_cpp.probe,
    "ollama": ollama.probe,
    "vllm": vllm.probe,
}


async def probe(
    session: aiohttp.ClientSession, endpoint: Endpoint, kind: EngineKind = "auto", name: str = ""
) -> Engine:
    """`name` is the config's name for the model, and picks one of several on a server."""
    api = Api(session, endpoint)
    if kind in _KNOWN:
        return await _KNOWN[kind](api, name)
    try:
        engine = await _probe_known(api, name)
    except DrafterError:
        if kind == "auto":
            raise
        facts = (await openai.probe(api, name)).facts
        return _Provisional(api, facts, name)
    if engine is None:
        return await openai.probe(api, name)
    return engine if kind == "auto" or engine.facts.fingerprint is None else TextOnly(engine)


async def probe_target(session: aiohttp.ClientSession, endpoint: Endpoint, name: str) -> Engine:
    """Of the engines that can verify drafts. One model's replicas may run either."""
    api = Api(session, endpoint)
    try:
        return await sglang.probe(api, name)
    except KeyRefused:
        raise
    except REFUSALS:
        if not vllm.is_vllm(await api.fetch("/v1/models", None, dict[str, Any])):
            raise
    return await vllm.probe(api, name)


async def _probe_known(api: Api, name: str) -> Engine | None:
    for probe_one in _KNOWN.values():
        with contextlib.suppress(*REFUSALS):
            return await probe_one(api, name)
    return None


class TextOnly:
    """A known engine that `engine: openai` makes draft by text.

    Its calls keep their salts, priorities and slots, which a plain OpenAI call would lose.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.facts = replace(
            engine.facts, fingerprint=None, vocab_size=0, kind="openai", plugin=False
        )
        self.complete = engine.complete
        self.unchanged = engine.unchanged
        self.tokenize = engine.tokenize
        self.detokenize = engine.detokenize
        self.render = engine.render

    def drafter(self, draft_steps: DraftSteps | None = None) -> Drafter:
        raise DrafterError("with `engine: openai` it takes only text")

    async def load(self) -> Load | None:
        load = await self._engine.load()
        if self._engine.facts.hazards != self.facts.hazards:  # llama.cpp's shows in its load
            self.facts = replace(self.facts, hazards=self._engine.facts.hazards)
        return load


class _Provisional(openai.OpenAiEngine):
    """With `engine: openai`, a server that fails on the routes of a known engine.

    It may do so on any route that it lacks, or be that engine in a bad moment.
    """

    async def unchanged(self) -> bool:
        try:
            await _probe_known(self._api, self._name)
        except DrafterError:
            return await super().unchanged()
        return False
