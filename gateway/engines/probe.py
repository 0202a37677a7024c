"""Finds out which engine a server runs. No probe generates a token.

A passing fault, such as a 429, a 503 or a time-out, never decides a fact for good: it fails the
probe, which is then made again. A refusal cannot be told from a fact, so `tails` repeats probes.
"""

from collections.abc import Awaitable, Callable

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import EngineKind
from spectre.gateway.engines import llama_cpp, ollama, openai, sglang, vllm
from spectre.gateway.engines.base import DrafterError, DraftRejected, Engine
from spectre.gateway.engines.http import NotOffered
from spectre.gateway.engines.text_only import TextOnly

_KNOWN: dict[str, Callable[[aiohttp.ClientSession, Endpoint, str], Awaitable[Engine]]] = {
    "sglang": sglang.probe,
    "llama.cpp": llama_cpp.probe,
    "ollama": ollama.probe,
    "vllm": vllm.probe,
}


async def probe(
    session: aiohttp.ClientSession, endpoint: Endpoint, kind: EngineKind = "auto", name: str = ""
) -> Engine:
    """`name` is the config's name for the model, and picks one of several on a server."""
    if kind in _KNOWN:
        return await _KNOWN[kind](session, endpoint, name)
    try:
        engine = await _probe_known(session, endpoint, name)
    except DrafterError:
        if kind == "auto":
            raise
        facts = (await openai.probe(session, endpoint, name)).facts
        return _Provisional(session, endpoint, facts, name)
    if engine is None:
        return await openai.probe(session, endpoint, name)
    return engine if kind == "auto" or engine.facts.fingerprint is None else TextOnly(engine)


async def _probe_known(
    session: aiohttp.ClientSession, endpoint: Endpoint, name: str
) -> Engine | None:
    for known in _KNOWN.values():
        try:
            return await known(session, endpoint, name)
        except (NotOffered, DraftRejected):
            continue
    return None


class _Provisional(openai.OpenAiEngine):
    """With `engine: openai`, a server that fails on the routes of a known engine.

    It may do so on any route that it lacks, or be that engine in a bad moment.
    """

    async def unchanged(self) -> bool:
        try:
            await _probe_known(self._session, self._endpoint, self._name)
        except DrafterError:
            return await super().unchanged()
        return False
