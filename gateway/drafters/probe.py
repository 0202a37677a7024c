"""Finds out which engine a server runs."""

import aiohttp

from ..config import EngineKind
from ..endpoint import Endpoint
from . import sglang
from .base import Engine
from .text_only import TextOnly


async def probe(
    session: aiohttp.ClientSession, endpoint: Endpoint, kind: EngineKind = "auto", name: str = ""
) -> Engine:
    """`name` is the config's name for the model."""
    engine = await sglang.probe(session, endpoint, name)
    return TextOnly(engine) if kind == "openai" else engine
