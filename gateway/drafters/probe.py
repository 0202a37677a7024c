"""Finds out which engine a server runs. No probe generates a token."""

import contextlib
from collections.abc import Awaitable, Callable

import aiohttp

from ..config import EngineKind
from ..endpoint import Endpoint
from . import llama_cpp, openai, sglang, vllm
from .base import DrafterError, DraftRejected, Engine
from .http import NotOffered
from .text_only import TextOnly

_KNOWN: dict[str, Callable[[aiohttp.ClientSession, Endpoint, str], Awaitable[Engine]]] = {
    "sglang": sglang.probe,
    "llama.cpp": llama_cpp.probe,
    "vllm": vllm.probe,
}


async def probe(
    session: aiohttp.ClientSession, endpoint: Endpoint, kind: EngineKind = "auto", name: str = ""
) -> Engine:
    """`name` is the config's name for the model, and picks one of several on a server."""
    if kind in _KNOWN:
        return await _KNOWN[kind](session, endpoint, name)
    # An engine that only fails for the moment must not pass for an unknown one ever after.
    not_this = (NotOffered, DraftRejected) if kind == "auto" else (DrafterError,)
    for known in _KNOWN.values():
        with contextlib.suppress(*not_this):
            engine = await known(session, endpoint, name)
            return engine if kind == "auto" else TextOnly(engine)
    return await openai.probe(session, endpoint, name)
