"""A stock llama.cpp server, through /completion."""

import secrets
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from spectre.engine_patches import protocol
from spectre.gateway.engines import common
from spectre.gateway.engines.base import (
    Completion,
    Drafter,
    DrafterError,
    DraftSteps,
    EngineFacts,
    Load,
    Messages,
)
from spectre.gateway.engines.client import HttpEngine, token_ids
from spectre.gateway.engines.http import (
    DRAFT_TIMEOUT,
    LOAD_TIMEOUT,
    REFUSALS,
    Api,
    Count,
    Encoded,
    NotOffered,
    ServerFault,
    positive,
)
from spectre.gateway.engines.id_drafter import UnbatchedDrafter
from spectre.gateway.engines.json_context import JsonContext
from spectre.gateway.engines.llama_slots import Context, SlotAllocator
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, Usage, valid_prefix

DRAFT_SEEDS = range(1 << 30, (1 << 30) + 4096)  # greedy calls need none, and /slots shows it
MAX_SLOTS = 1024
RUNS_AT_ONCE = 4096
MAX_CACHE_LOSSES = 3  # of a slot's whole cache, after which it is taken to empty idle slots
# Older builds fail a draft that starts inside a character, or is not UTF-8 at all.
_NOT_UTF8 = (b"Failed to parse input", b"does not match the expected")
SHARED_CACHE = (
    "its idle slots are emptied, as when they share one KV cache. If drafts fill that, every"
    " running request fails: give it --parallel N, and no --kv-unified"
)
# Whatever is left out here, it takes from its command line.
_GREEDY = {
    "samplers": ["top_k"],
    "top_k": 1,
    "mirostat": 0,
    "logit_bias": [],
    "stop": ["\x1f\x1e\x1f"],  # in no answer; an empty list would leave it its own
    "ignore_eos": False,  # here it would bar the token that ends a turn
    "n_probs": 2,
    "return_tokens": True,  # only without streaming, which drops ids inside a character
    "response_fields": ["tokens", "content", "completion_probabilities", "timings"],
}


class _Probability(msgspec.Struct):
    token: str = ""
    logprob: float | None = None
    id: int = -1
    top_logprobs: "list[_Probability]" = []


class _Timings(msgspec.Struct, frozen=True):
    cache_n: int = 0
    prompt_n: int = 0


class _Reply(msgspec.Struct):
    tokens: list[int]
    content: str = ""
    completion_probabilities: list[_Probability] = []  # has none for an id inside a character
    timings: _Timings = _Timings()

    def logprobs(self) -> list[float | None]:
        return [entry.logprob for entry in self.completion_probabilities]

    def runners_up(self) -> list[tuple[int, float | None]]:
        seconds = (entry.top_logprobs[1:2] for entry in self.completion_probabilities)
        return [(entry.id, entry.logprob) for second in seconds for entry in second]

    def usage(self) -> Usage:
        cached, read = self.timings.cache_n, self.timings.prompt_n
        return common.clamp_usage(cached + read, cached, len(self.tokens))


class _Parameters(msgspec.Struct, frozen=True):
    seed: int = 0


class _Slot(msgspec.Struct):
    id: int
    is_processing: bool
    n_prompt_tokens: int | None = None  # None until its first request, and on older builds
    params: _Parameters = _Parameters()


class _Meta(msgspec.Struct):
    n_vocab: Count
    n_params: int = 0


class _Card(msgspec.Struct):
    meta: _Meta


class LlamaEngine(HttpEngine):
    def __init__(self, api: Api, facts: EngineFacts) -> None:
        super().__init__(api, facts)
        self.allocator = SlotAllocator(facts.slots or 1)
        # By default it moves each idle slot's cache to memory when any request starts, and
        # brings it back only for a request that names no slot.
        self.empties_idle_slots = False
        self._cache_losses = 0
        self._seed = secrets.choice(DRAFT_SEEDS)

    def drafter(self, draft_steps: DraftSteps | None = None) -> Drafter:
        return _Drafter(self)

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        reply = await self.generate(None, text, text, count, common.salt(cache_salt))
        pieces = [entry.token for entry in reply.completion_probabilities]
        return common.completion(reply.content, count, pieces, reply.logprobs(), reply.usage())

    async def generate(
        self,
        sequence: Hashable | None,
        context: Context,
        prompt: Encoded | str,
        count: int,
        cache_salt: str,
    ) -> _Reply:
        """`prompt` is what is sent. `context` is its start, by which a slot is chosen."""
        if not (lease := self.allocator.find(sequence, context, cache_salt, time.monotonic())):
            return _Reply([])
        slot = lease.slot
        warm = len(context) > 1 and lease.holds(context, cache_salt)
        body = _GREEDY | {
            "prompt": prompt,
            "n_predict": count,
            "seed": self._seed,
            "id_slot": -1 if self.empties_idle_slots else slot,
            "cache_prompt": lease.salt == cache_salt,  # in place of the salts that it lacks
        }
        if isinstance(context, str) and (end := self.facts.settings.get("eos_token")):
            body["preserved_tokens"] = [end]  # or it is left out of the text
        if lease.salt != cache_salt:
            lease.salt = None  # until we know that this call has run
        lease.calls += 1
        try:
            reply = await self._api.fetch("/completion", body, _Reply, DRAFT_TIMEOUT)
        except ServerFault as fault:
            if not any(sign in fault.start for sign in _NOT_UTF8):
                raise
            reply, warm = _Reply([]), False
        finally:
            lease.calls -= 1
            lease.last_used = time.monotonic()
        if lease.slot == slot and not lease.calls:
            lease.keep(context, cache_salt)
        if warm and not reply.timings.cache_n and not self.empties_idle_slots:
            self._cache_losses += 1
            await self.load()
        return reply

    async def unchanged(self) -> bool:
        """Uses only routes that do not wake a server that sleeps."""
        return await _settings(self._api) == self.facts.settings

    async def load(self) -> Load | None:
        """Its queue shows only in /metrics, where each poll resets its owner's rate gauges."""
        try:
            slots = await self._api.fetch("/slots", None, list[_Slot], LOAD_TIMEOUT)
        except NotOffered:
            return None
        running = [slot for slot in slots if slot.is_processing]
        native = {slot.id for slot in running if slot.params.seed not in DRAFT_SEEDS}
        others = (s for s in slots if s.params.seed in DRAFT_SEEDS and s.params.seed != self._seed)
        self.allocator.observe_other_gateways({slot.id for slot in others})
        sizes = [s.n_prompt_tokens for s in slots if s.n_prompt_tokens is not None]
        emptied = any(slot.n_prompt_tokens == 0 and not slot.is_processing for slot in slots)
        if emptied or (not sizes and self._cache_losses >= MAX_CACHE_LOSSES):
            self.empties_idle_slots = True
        if self.empties_idle_slots and len(slots) > 1:
            self.facts = replace(self.facts, hazards=(SHARED_CACHE,))
        taken = set() if self.empties_idle_slots else native
        self.allocator.observe_native(taken, time.monotonic())
        return Load(len(running), drafts=len(running) - len(native))

    async def tokenize(self, text: str) -> list[int]:
        return await _tokenize(self._api, text)

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        """The route takes one run, so they go as one, with a mark between them."""
        mark = await self.tokenize(f"\x1f{secrets.token_hex(4)}\x1e")
        separator = await self._text(mark)
        texts = []
        for start in range(0, len(runs), RUNS_AT_ONCE):
            some = runs[start : start + RUNS_AT_ONCE]
            text = await self._text([i for run in some for i in (*run, *mark)])
            texts += text.split(separator)[:-1] if separator else []
        if len(texts) != len(runs):
            raise DrafterError(f"/detokenize gave {len(texts)} texts for {len(runs)} runs")
        return texts

    async def _text(self, ids: Sequence[int]) -> str:
        body = {"tokens": [i for i in ids if i < self.facts.vocab_size]}
        return await self._api.field("/detokenize", body, "content", str)

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        try:
            body = common.chat_body(messages, thinking)
            return await self._api.field("/apply-template", body, "prompt", str)
        except REFUSALS:
            return None


class _Drafter(UnbatchedDrafter):
    def __init__(self, engine: LlamaEngine) -> None:
        super().__init__(engine.facts.vocab_size, self._draft)
        self._engine = engine
        self._name = object()  # two targets may number their sequences alike

    def close(self, sequence: int) -> None:
        super().close(sequence)
        self._engine.allocator.release((self._name, sequence))

    async def _draft(self, request: DraftRequest, context: JsonContext) -> DraftResult:
        sequence = (self._name, request.sequence)
        ids = context.prompt.ids
        prompt = Encoded(context.pieces(request))
        reply = await self._engine.generate(sequence, ids, prompt, request.count, context.salt)
        tokens = valid_prefix(reply.tokens, request.count, self._vocab_size)
        return common.draft_result(tokens, reply.logprobs(), reply.usage(), reply.runners_up())


async def probe(api: Api, name: str) -> LlamaEngine:
    settings = await _settings(api)
    facts = EngineFacts(
        protocol.fingerprint(await _tokenize(api, protocol.FINGERPRINT_TEXT)),
        settings["n_vocab"],
        settings["n_ctx"] - 1,  # it stops one short of a full slot
        settings,
        kind="llama.cpp",
        model=str(settings["model_path"] or ""),
        slots=min(settings["total_slots"], MAX_SLOTS),
    )
    return LlamaEngine(api, facts)


async def _settings(api: Api) -> dict[str, Any]:
    """Returns the settings that stay as they are while it runs."""
    props = await api.fetch("/props", None, dict[str, Any])
    match props:
        case {"total_slots": slots, "default_generation_settings": {"n_ctx": window}} if positive(
            slots
        ) and positive(window):
            (card,) = await api.field("/v1/models", None, "data", tuple[_Card])
            keys = "total_slots", "model_path", "eos_token", "build_info", "endpoint_slots"
            settings = {key: props.get(key) for key in keys}
            return settings | {"n_ctx": window} | msgspec.structs.asdict(card.meta)
    raise NotOffered("/props gives no slots: is this a llama.cpp server with one model?")


async def _tokenize(api: Api, text: str) -> list[int]:
    return await token_ids(api, {"content": text, "add_special": False, "parse_special": True})
