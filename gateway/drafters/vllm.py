"""A stock vLLM server, through /v1/completions with token ids."""

import re
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import aiohttp
import msgspec

from spectre.engine_patches import protocol

from ..endpoint import Endpoint
from .base import (
    DRAFT_PRIORITY,
    Completion,
    Drafter,
    DrafterError,
    DraftRejected,
    EngineFacts,
    Guess,
    Load,
    Messages,
)
from .calls import Call, IdDrafter, chat_body, salt, together
from .http import DRAFT_TIMEOUT, LOAD_TIMEOUT, NotOffered, Tokens, fetch, positive, read
from .openai import Reply, model_card
from .vocab_size import find_vocab_size

RUNS_AT_ONCE = 8  # /detokenize takes one a call
# Its /metrics has hundreds of lines, and a full parse of them would hold up the event loop.
_REQUESTS = re.compile(rb"\nvllm:num_requests_(running|waiting)(?:\{.*\})? (\d{1,9})\b")
# Polls ask for two gauges only, where that works, so that it need not write out all the rest.
_FILTER = "?name[]=vllm:num_requests_running&name[]=vllm:num_requests_waiting"
_CACHE = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")


class _Prompt(msgspec.Struct):
    prompt: str


class VllmEngine:
    def __init__(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, facts: EngineFacts
    ) -> None:
        self.facts = facts
        self._session, self._endpoint = session, endpoint
        self._fetch = partial(fetch, session, endpoint)
        self._priority = -DRAFT_PRIORITY  # here the smaller wins

    def drafter(self) -> Drafter:
        return _Drafter(self)

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        body = {"prompt": text, "skip_special_tokens": False, "include_stop_str_in_output": True}
        return (await self.generate(body, count, salt(cache_salt))).completion(count)

    async def generate(self, body: dict[str, Any], count: int, cache_salt: str) -> Reply:
        body = body | {
            "model": self.facts.settings["id"],
            "max_tokens": count,
            "temperature": 0,
            "repetition_penalty": 1,  # a model's generation_config.json may set one
            "logprobs": 0,
            "cache_salt": cache_salt,
            "request_id": f"spectre-draft-{secrets.token_hex(12)}",
        }
        if self._priority:
            try:
                return await self._post(body | {"priority": self._priority})
            except DraftRejected:  # older releases refuse a priority that they do not act on
                pass
        reply = await self._post(body)
        self._priority = 0
        return reply

    async def _post(self, body: dict[str, Any]) -> Reply:
        return await self._fetch("/v1/completions", body, Reply, DRAFT_TIMEOUT)

    async def unchanged(self) -> bool:
        settings = self.facts.settings
        card = await model_card(self._session, self._endpoint, settings["id"])
        return _identity(card).items() <= settings.items()

    async def load(self) -> Load | None:
        counts: dict[bytes, int] = {}
        for state, count in _REQUESTS.findall(
            await _metrics(self._session, self._endpoint, self.facts.settings["filter"])
        ):
            counts[state] = counts.get(state, 0) + int(count)
        return Load(counts.get(b"running", 0), counts.get(b"waiting", 0)) if counts else None

    async def tokenize(self, text: str) -> list[int]:
        return await _tokenize(self._session, self._endpoint, text)

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        return await _detokenize(self._session, self._endpoint, runs)

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        try:
            ids = (await self._fetch("/tokenize", chat_body(messages, thinking), Tokens)).tokens
        except (DraftRejected, NotOffered):
            return None
        return (await self.detokenize([ids]))[0]


class _Drafter(IdDrafter):
    def __init__(self, engine: VllmEngine) -> None:
        super().__init__(engine.facts.vocab_size)
        self._engine = engine

    async def _generate(self, calls: Sequence[Call]) -> list[Guess]:
        """A request of several prompts has one salt and one count for all, so each goes alone."""
        return await together(map(self._generate_one, calls))

    async def _generate_one(self, call: Call) -> Guess:
        # Here ignore_eos only goes on past the end of a turn; it does not bar that token.
        body = {"prompt": call.ids, "return_token_ids": True, "ignore_eos": True}
        reply = await self._engine.generate(body, call.count, call.salt)
        if (ids := reply.choices[0].token_ids) is None:
            raise DrafterError("/v1/completions gave no token ids: set `engine: openai`")
        return self._guess(call, ids, reply.logprobs(), reply.counts())


async def probe(session: aiohttp.ClientSession, endpoint: Endpoint, name: str) -> VllmEngine:
    card = await model_card(session, endpoint, name)
    window = positive(card.get("max_model_len"))
    if card.get("owned_by") != "vllm" or not window:
        raise NotOffered("/v1/models gives no model of vLLM's own: is this a vLLM server?")

    async def has_text(ids: range) -> bool:
        return any(await _detokenize(session, endpoint, [ids]))

    metrics = await _metrics(session, endpoint)
    filters = _REQUESTS.search(await _metrics(session, endpoint, _FILTER))
    labels = found[1].decode(errors="replace") if (found := _CACHE.search(metrics)) else ""
    cache = dict(re.findall(r'(\w{1,64})="([^"]{0,18})"', labels[:16384]))
    blocks, size = (cache.get(key, "") for key in ("num_gpu_blocks", "block_size"))
    facts = EngineFacts(
        protocol.fingerprint(await _tokenize(session, endpoint, protocol.FINGERPRINT_TEXT)),
        await find_vocab_size(has_text),
        window,
        _identity(card) | {"cache": cache, "filter": _FILTER if filters else ""},
        kind="vllm",
        model=str(card.get("root") or card["id"]),
        cache_tokens=int(blocks) * int(size) if blocks.isdecimal() and size.isdecimal() else None,
        prefix_cache=cache.get("enable_prefix_caching") == "True",
    )
    return VllmEngine(session, endpoint, facts)


def _identity(card: dict[str, Any]) -> dict[str, Any]:
    return {key: card.get(key) for key in ("id", "root", "max_model_len")}


async def _metrics(session: aiohttp.ClientSession, endpoint: Endpoint, query: str = "") -> bytes:
    try:
        return b"\n" + await read(session, endpoint, f"/metrics{query}", None, LOAD_TIMEOUT)
    except NotOffered:
        return b""


async def _tokenize(session: aiohttp.ClientSession, endpoint: Endpoint, text: str) -> list[int]:
    body = {"prompt": text, "add_special_tokens": False}
    return (await fetch(session, endpoint, "/tokenize", body, Tokens)).tokens


async def _detokenize(
    session: aiohttp.ClientSession, endpoint: Endpoint, runs: Sequence[Sequence[int]]
) -> list[str]:
    texts: list[str] = []
    for start in range(0, len(runs), RUNS_AT_ONCE):
        replies = await together(
            fetch(session, endpoint, "/detokenize", {"tokens": list(run)}, _Prompt)
            for run in runs[start : start + RUNS_AT_ONCE]
        )
        texts += (reply.prompt for reply in replies)
    return texts
