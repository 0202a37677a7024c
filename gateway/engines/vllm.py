"""A stock vLLM server, through /v1/completions with token ids."""

import contextlib
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from spectre.gateway.engines import common, vllm_metrics
from spectre.gateway.engines.base import (
    DRAFT_PRIORITY,
    Completion,
    Drafter,
    DrafterError,
    DraftRejected,
    DraftSteps,
    EngineFacts,
    Load,
)
from spectre.gateway.engines.client import TokenizingEngine, probe_fingerprint
from spectre.gateway.engines.http import DRAFT_TIMEOUT, Api, Encoded, NotOffered, positive
from spectre.gateway.engines.id_drafter import UnbatchedDrafter
from spectre.gateway.engines.json_context import JsonContext
from spectre.gateway.engines.openai import Reply, model_card
from spectre.gateway.engines.ranks import Ranked, Ranks
from spectre.gateway.engines.vocab_size import IMPOSSIBLE_BIAS, find_valid_ids, number_in_refusal
from spectre.gateway.failures.tasks import gather_or_cancel
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, valid_prefix

OWNER = "vllm"  # of each model that it lists
RUNS_AT_ONCE = 8  # /detokenize takes one a call
# Its /metrics has hundreds of lines, and a full parse of them would hold up the event loop.
_REQUESTS = re.compile(rb"\nvllm:num_requests_(running|waiting)(?:\{.*\})? (\d{1,9})\b")
# Polls ask for two gauges only, where that works, so that it need not write out all the rest.
_FILTER = "?name[]=vllm:num_requests_running&name[]=vllm:num_requests_waiting"
_ENGINES = re.compile(rb'\nvllm:num_requests_running\{.*?\bengine="(\d{1,3})"')
_QUEUE_REFUSALS = re.compile(rb"\nvllm:admission_rejections_total\{.*\} [1-9]")
_VOCAB_SIZE = re.compile(rb"Vocabulary size: (\d{1,9})\D")
# A model's generation_config.json may set these. Its other settings do nothing at temperature 0.
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
QUEUE_LIMIT = (
    "it has refused requests at a queue limit, which drafts count towards:"
    " drop --max-num-queued-reqs and --max-num-queued-tokens"
)


class VllmEngine(TokenizingEngine):
    def __init__(self, api: Api, facts: EngineFacts) -> None:
        super().__init__(api, facts)
        self._takes_priority: bool | None = None  # older releases refuse one that they ignore
        self._ranks = Ranks(facts.ranks)

    def drafter(self, draft_steps: DraftSteps | None = None) -> Drafter:
        size = self.facts.vocab_size
        return Ranked(self._ranks, lambda rank: UnbatchedDrafter(size, partial(self._draft, rank)))

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        body = {"prompt": text, "skip_special_tokens": False, "include_stop_str_in_output": True}
        if self.facts.unembedded_ids:  # the text may spell one
            body["prompt"] = await self._embeddable_ids(text)
        rank = self._ranks.for_text(text, cache_salt)
        return (await self.generate(body, rank, count, common.salt(cache_salt))).completion(count)

    async def generate(self, body: dict[str, Any], rank: int, count: int, cache_salt: str) -> Reply:
        body = body | {
            "model": self.facts.settings["id"],
            "max_tokens": count,
            "temperature": 0,
            **_NO_PENALTIES,
            "logprobs": 0,
            "cache_salt": cache_salt,
            "request_id": f"spectre-draft-{secrets.token_hex(12)}",
        }
        # The last, since the smaller wins: short of KV, it preempts the request that ranks last.
        ranked = body | {"priority": DRAFT_PRIORITY}
        if self._takes_priority is not None:
            return await self._post(ranked if self._takes_priority else body, rank)
        for _ in range(2):  # one refusal may be a passing fault
            with contextlib.suppress(DraftRejected):
                reply = await self._post(ranked, rank)
                self._takes_priority = True
                return reply
        reply = await self._post(body, rank)
        self._takes_priority = bool(self._takes_priority)  # another call may have found out
        return reply

    async def _post(self, body: dict[str, Any], rank: int) -> Reply:
        headers = {"X-data-parallel-rank": str(rank)} if self.facts.ranks > 1 else None
        return await self._api.fetch("/v1/completions", body, Reply, DRAFT_TIMEOUT, headers)

    async def unchanged(self) -> bool:
        api, facts = self._api, self.facts
        card = await model_card(api, facts.settings["id"])
        if not _identity(card).items() <= facts.settings.items():
            return False
        metrics = await vllm_metrics.read(api)
        refuses = bool(_QUEUE_REFUSALS.search(metrics))
        return _ranks(metrics) == facts.ranks and refuses == (QUEUE_LIMIT in facts.hazards)

    async def load(self) -> Load | None:
        metrics = await vllm_metrics.read(self._api, self.facts.settings["filter"])
        counts = Counter[bytes]()
        for state, count in _REQUESTS.findall(metrics):
            counts[state] += int(count)
        return Load(counts[b"running"], counts[b"waiting"]) if counts else None

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        return await _detokenize(self._api, runs)

    async def _draft(self, rank: int, request: DraftRequest, context: JsonContext) -> DraftResult:
        """A request of several prompts has one salt and one count for all, so each goes alone."""
        prompt = Encoded(context.pieces(request))
        # Here ignore_eos only goes on past the end of a turn; it does not bar that token.
        body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True}
        reply = await self.generate(body, rank, request.count, context.salt)
        if (ids := reply.choices[0].token_ids) is None:
            raise DrafterError("/v1/completions gave no token ids: set `engine: openai`")
        tokens = valid_prefix(ids, request.count, self.facts.vocab_size)
        return common.draft_result(tokens, reply.logprobs(), reply.counts())


async def probe(api: Api, name: str) -> VllmEngine:
    card = await model_card(api, name)
    window = positive(card.get("max_model_len"))
    if card.get("owned_by") != OWNER or not window:
        raise NotOffered("/v1/models gives no model of vLLM's own: is this a vLLM server?")

    async def has_text(ids: range) -> bool:
        return any(await _detokenize(api, [ids]))

    metrics = await vllm_metrics.read(api)
    filters = _REQUESTS.search(await vllm_metrics.read(api, _FILTER))
    cache = vllm_metrics.cache_config(metrics)
    blocks, size = (cache.get(key, "") for key in ("num_gpu_blocks", "block_size"))
    ids = await find_valid_ids(has_text, await _embedding_size(api, card["id"]))
    facts = EngineFacts(
        await probe_fingerprint(api),
        ids.count,
        window,
        _identity(card) | {"cache": cache, "filter": _FILTER if filters else ""},
        kind="vllm",
        model=str(card.get("root") or card["id"]),
        cache_tokens=int(blocks) * int(size) if blocks.isdecimal() and size.isdecimal() else None,
        prefix_cache=cache.get("enable_prefix_caching") == "True",
        hazards=(*ids.hazards, *([QUEUE_LIMIT] if _QUEUE_REFUSALS.search(metrics) else [])),
        ranks=_ranks(metrics),
        cache_step=max(1, int(size)) if size.isdecimal() else 1,
        recurrent=vllm_metrics.recurrent(metrics),
        unembedded_ids=ids.unembedded,
    )
    return VllmEngine(api, facts)


def is_vllm(listing: dict[str, Any]) -> bool:
    """By the body of /v1/models."""
    match listing.get("data"):
        case [{"owned_by": owner}, *_]:
            return bool(owner == OWNER)
    return False


async def adapters(api: Api) -> set[str]:
    """The LoRA adapters that it has now. A request names one as its model."""
    cards = await api.field("/v1/models", None, "data", list[dict[str, Any]])
    return {str(card.get("id")) for card in cards if card.get("parent")}


async def _embedding_size(api: Api, model: str) -> int | None:
    # With no token allowed, it is refused even if the bias is not.
    body = {"model": model, "prompt": [0], "max_tokens": 1, "allowed_token_ids": []}
    request = api.read("/v1/completions", body | IMPOSSIBLE_BIAS)
    return await number_in_refusal(request, _VOCAB_SIZE)


def _ranks(metrics: bytes) -> int:
    return max(1, len(set(_ENGINES.findall(metrics))))


def _identity(card: dict[str, Any]) -> dict[str, Any]:
    return {key: card.get(key) for key in ("id", "root", "max_model_len")}


async def _detokenize(api: Api, runs: Sequence[Sequence[int]]) -> list[str]:
    texts: list[str] = []
    for start in range(0, len(runs), RUNS_AT_ONCE):
        texts += await gather_or_cancel(
            api.field("/detokenize", {"tokens": list(run)}, "prompt", str)
            for run in runs[start : start + RUNS_AT_ONCE]
        )
    return texts
