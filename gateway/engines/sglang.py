"""A stock SGLang server, through /generate."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec

from spectre.engine_patches import protocol
from spectre.gateway.engines import common, sglang_settings
from spectre.gateway.engines.base import (
    Completion,
    Drafter,
    DrafterError,
    DraftSteps,
    EngineFacts,
    Load,
)
from spectre.gateway.engines.client import TokenizingEngine, probe_fingerprint
from spectre.gateway.engines.http import (
    DRAFT_TIMEOUT,
    LOAD_TIMEOUT,
    Api,
    Count,
    Encoded,
    NotOffered,
    positive,
)
from spectre.gateway.engines.id_drafter import Batch, IdDrafter
from spectre.gateway.engines.ranks import Ranked, Ranks
from spectre.gateway.engines.sglang_load import VisibleDraftCalls
from spectre.gateway.engines.sglang_plugin import PluginDrafter, Route, detect
from spectre.gateway.engines.vocab_size import IMPOSSIBLE_BIAS, find_valid_ids, number_in_refusal
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.speculation.drafts import DraftResult, Usage, valid_prefix

MAX_ABORTS = 64  # on their way at once; the others' requests end by themselves, a little later
_LOADS = "/v1/loads?include=core"
_LAST_ID = re.compile(rb"logit_bias [a-z ]+ \[0, (\d{1,9})\]")


class _Meta(msgspec.Struct, frozen=True):
    output_token_logprobs: tuple[tuple[float | None, int, str | None], ...] = ()
    output_top_logprobs: tuple[tuple[tuple[float | None, int, str | None], ...] | None, ...] = ()
    prompt_tokens: int = 0
    cached_tokens: int = 0


class _Generated(msgspec.Struct):
    output_ids: tuple[int, ...]
    text: str = ""
    meta_info: _Meta = _Meta()

    def logprobs(self) -> list[float | None]:
        return [entry[0] for entry in self.meta_info.output_token_logprobs]

    def result(self, count: int, vocab_size: int, brief: bool) -> DraftResult:
        tokens = valid_prefix(self.output_ids, count, vocab_size)
        if brief:
            return DraftResult(tokens, usage=self.usage())
        tops = self.meta_info.output_top_logprobs
        runners_up = [(token, logprob) for top in tops if top for logprob, token, _ in top[1:2]]
        return common.draft_result(tokens, self.logprobs(), self.usage(), runners_up)

    def usage(self) -> Usage:
        meta = self.meta_info
        return common.clamp_usage(meta.prompt_tokens, meta.cached_tokens, len(self.output_ids))


class _Rank(msgspec.Struct):
    num_running_reqs: Count
    num_waiting_reqs: Count = 0


class SglangEngine(TokenizingEngine):
    def __init__(self, api: Api, facts: EngineFacts) -> None:
        super().__init__(api, facts)
        self._aborts: set[asyncio.Task[None]] = set()
        self._draft_tags = sglang_settings.draft_tags(facts.settings)
        self._neutral = sglang_settings.neutral_sampling(facts.settings)
        self._sampling = lru_cache(protocol.MAX_DRAFT_TOKENS)(partial(_sampling, self._neutral))
        self._ranks = Ranks(facts.ranks)
        self._visible = VisibleDraftCalls(
            positive(facts.settings.get("load_snapshot_publish_interval"))
        )

    def drafter(self, draft_steps: DraftSteps | None = None) -> Drafter:
        size = self.facts.vocab_size
        if self.facts.plugin:
            return Ranked(self._ranks, partial(PluginDrafter, Route(self._api), size, draft_steps))
        return Ranked(self._ranks, lambda rank: IdDrafter(size, partial(self._draft, rank)))

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        sampling = self._neutral | {"temperature": 0, "max_new_tokens": count}
        body = {
            "cache_salt": [common.salt(cache_salt)],
            "sampling_params": [sampling | {"skip_special_tokens": False, "no_stop_trim": True}],
            "return_logprob": True,
            "return_text_in_logprobs": True,
        }
        if self.facts.unembedded_ids:  # the text may spell one
            body["input_ids"] = [await self._embeddable_ids(text)]
        else:
            body["text"] = [text]
        (reply,) = await self._generate(body, self._ranks.for_text(text, cache_salt), [count])
        pieces = [entry[2] or "" for entry in reply.meta_info.output_token_logprobs]
        return common.completion(reply.text, count, pieces, reply.logprobs(), reply.usage())

    async def _generate(
        self, body: dict[str, Any], rank: int, counts: list[int]
    ) -> list[_Generated]:
        """`body` has a prompt for each of `counts`."""
        # All of one width, because an abort takes every request whose id starts with the given.
        call = f"spectre-draft-{secrets.token_hex(12)}"
        prompts = len(counts)
        ids = [f"{call}{number:04x}" for number in range(prompts)]
        body = body | self._draft_tags | {"rid": ids}
        if self.facts.ranks > 1:
            body["routed_dp_rank"] = rank
        try:
            with self._visible.call(prompts, max(counts)):
                replies = await self._api.fetch("/generate", body, list[_Generated], DRAFT_TIMEOUT)
        except asyncio.CancelledError:
            # SGLang looks for a closed connection only every few seconds.
            for rid in ids[: MAX_ABORTS - len(self._aborts)]:
                task = spawn(self._abort(rid), "abort a draft call")
                self._aborts.add(task)
                task.add_done_callback(self._aborts.discard)
            raise
        if len(replies) != prompts:
            raise DrafterError(f"/generate gave {len(replies)} answers to {prompts} prompts")
        return replies

    async def _abort(self, rid: str) -> None:
        if not self._api.session.closed:
            with contextlib.suppress(DrafterError):
                await self._api.read("/abort_request", {"rid": rid})

    async def unchanged(self) -> bool:
        api, facts = self._api, self.facts
        settings = await self._api.fetch("/server_info", None, dict[str, Any])
        if sglang_settings.relied_on(settings) != sglang_settings.relied_on(facts.settings):
            return False
        if await probe_fingerprint(api) != facts.fingerprint:
            return False
        return facts.plugin or not await detect(api)  # its loss fails a draft call

    async def load(self) -> Load | None:
        try:
            ranks = await self._api.field(_LOADS, None, "loads", list[_Rank], LOAD_TIMEOUT)
        except NotOffered:
            return None
        running = sum(rank.num_running_reqs for rank in ranks)
        waiting = sum(rank.num_waiting_reqs for rank in ranks)
        drafts = min(self._visible.take_peak(), running + waiting)  # plugin streams never show
        return Load(running, waiting, drafts) if ranks else None

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        return await _detokenize(self._api, runs)

    async def _draft(self, rank: int, batch: Batch) -> list[DraftResult]:
        pieces = [b"["]
        for request, context in batch:
            pieces += (*context.pieces(request), b",")
        pieces[-1] = b"]"
        brief = all(request.brief for request, _ in batch)
        counts = [request.count for request, _ in batch]
        body = {
            "input_ids": Encoded(pieces),
            "cache_salt": [context.salt for _, context in batch],
            "sampling_params": list(map(self._sampling, counts)),
            **({} if brief else {"return_logprob": True, "top_logprobs_num": 2}),
        }
        replies = await self._generate(body, rank, counts)
        return [
            reply.result(count, self.facts.vocab_size, brief)
            for count, reply in zip(counts, replies, strict=True)
        ]


def _sampling(neutral: dict[str, Any], count: int) -> msgspec.Raw:
    # Here ignore_eos only goes on past the end of a turn; it does not bar that token.
    params = neutral | {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    return msgspec.Raw(msgspec.json.encode(params))


async def probe(api: Api, name: str) -> SglangEngine:
    """Generates nothing, so it is safe on a target."""
    settings = await api.fetch("/server_info", None, dict[str, Any])
    if not (window := positive(settings.get("max_req_input_len"))):
        error = DrafterError if "model_path" in settings else NotOffered
        raise error("/server_info gives no max_req_input_len: is this an SGLang engine?")

    async def has_text(ids: range) -> bool:
        return any(await _detokenize(api, [[i] for i in ids]))

    pool = positive(settings.get("max_total_num_tokens"))
    plugin = await detect(api)
    if plugin and pool:  # its streams hold at most half of the pool, in whole pages
        window = min(window, max(1, pool // 2 - (positive(settings.get("page_size")) or 1)))
    ids = await find_valid_ids(has_text, await _embedding_size(api, settings))
    facts = EngineFacts(
        await probe_fingerprint(api),
        ids.count,
        window,
        settings,
        model=str(settings.get("tokenizer_path") or settings.get("model_path") or ""),
        slots=sglang_settings.slots(settings),
        cache_tokens=pool,
        prefix_cache=not settings.get("disable_radix_cache"),
        plugin=plugin is not None,
        max_rows=plugin.max_rows if plugin else 0,
        hazards=(*sglang_settings.hazards(settings), *ids.hazards),
        ranks=sglang_settings.ranks(settings),
        cache_step=sglang_settings.cache_step(settings),
        recurrent=sglang_settings.recurrent(settings),
        unembedded_ids=ids.unembedded,
    )
    return SglangEngine(api, facts)


async def _embedding_size(api: Api, settings: dict[str, Any]) -> int | None:
    two_grammars = {"regex": "a", "ebnf": "a"}  # so it is refused even if the bias is not
    sampling = sglang_settings.neutral_sampling(settings) | IMPOSSIBLE_BIAS | two_grammars
    body = {"input_ids": [0], "sampling_params": sampling, "log_metrics": False}
    last = await number_in_refusal(api.read("/generate", body), _LAST_ID)
    return None if last is None else last + 1


async def _detokenize(api: Api, runs: Sequence[Sequence[int]]) -> list[str]:
    if not runs:
        return []
    body = {"tokens": [list(run) for run in runs], "skip_special_tokens": False}
    texts = await api.field("/detokenize", body, "text", list[str])
    if len(texts) != len(runs):
        raise DrafterError(f"/detokenize gave {len(texts)} texts for {len(runs)} runs")
    return texts
