"""Any server with OpenAI's /v1/completions. It drafts by text."""

import contextlib
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from spectre.gateway.engines import common
from spectre.gateway.engines.base import Completion, DrafterError, EngineFacts
from spectre.gateway.engines.client import HttpEngine
from spectre.gateway.engines.http import DRAFT_TIMEOUT, REFUSALS, Api, positive
from spectre.gateway.speculation.drafts import Usage

DEFAULT_WINDOW = 2048  # where neither it nor the config says
WINDOW_KEYS = ("max_model_len", "context_length", "max_context_length", "context_window")
DRAFT_USER = "spectre-draft"
# The groups of optional fields that are tried, in this order.
_OPTIONAL = ("user", "logprobs", "extensions"), ("user", "logprobs"), ("user", "extensions")
_ATTEMPTS = [
    (*some, *rest) for rest in (("penalties",), ()) for some in (*_OPTIONAL, ("user",), ())
]


class _Logprobs(msgspec.Struct, frozen=True):
    tokens: tuple[str, ...] | None = None
    token_logprobs: tuple[float | None, ...] | None = None


class _Choice(msgspec.Struct):
    text: str
    token_ids: list[int] | None = None  # vLLM's
    logprobs: _Logprobs | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class Reply(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None

    def logprobs(self) -> Sequence[float | None]:
        return (self.choices[0].logprobs or _Logprobs()).token_logprobs or ()

    def counts(self) -> Usage:
        usage = self.usage or _Usage()
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens
        return common.clamp_usage(usage.prompt_tokens, cached, usage.completion_tokens)

    def completion(self, count: int) -> Completion:
        choice = self.choices[0]
        pieces = (choice.logprobs or _Logprobs()).tokens or ()
        return common.completion(choice.text, count, pieces, self.logprobs(), self.counts())


class OpenAiEngine(HttpEngine):
    _extras: tuple[str, ...] | None = None  # the groups that it takes, once that is known

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        """Many servers refuse a field that they do not know, so the first call finds out."""
        body = {"model": self.facts.model, "prompt": text, "max_tokens": count, "temperature": 0}
        extras: dict[str, dict[str, object]] = {
            "user": {"user": DRAFT_USER},
            "logprobs": {"logprobs": 1},
            "penalties": {"presence_penalty": 0, "frequency_penalty": 0},  # over its defaults
            "extensions": {"cache_salt": common.salt(cache_salt), "repetition_penalty": 1},
        }

        async def post(groups: tuple[str, ...]) -> Completion:
            fields = {name: value for group in groups for name, value in extras[group].items()}
            reply = await self._api.fetch("/v1/completions", body | fields, Reply, DRAFT_TIMEOUT)
            self._extras = groups
            return reply.completion(count)

        # The first twice, since one refusal may be a passing fault.
        *earlier, last = [_ATTEMPTS[0], *_ATTEMPTS] if self._extras is None else [self._extras]
        for groups in earlier:
            with contextlib.suppress(*REFUSALS):
                return await post(groups)
        return await post(last)

    async def unchanged(self) -> bool:
        return await _facts(self._api, self._name) == self.facts


async def probe(api: Api, name: str) -> OpenAiEngine:
    return OpenAiEngine(api, await _facts(api, name), name)


async def model_card(api: Api, name: str) -> dict[str, Any]:
    """That of the model with this name, or else of the only one that is no adapter."""
    cards = await api.field("/v1/models", None, "data", list[dict[str, Any]])
    cards = [card for card in cards if isinstance(card.get("id"), str)]
    bases = {str(card.get("root") or card["id"]): card for card in cards if not card.get("parent")}
    found = [card for card in cards if card["id"] == name] or list(bases.values())
    if len(found) != 1:
        raise DrafterError(
            f"/v1/models lists {len(found)} models, and none is {name!r}: give this model the"
            " name that its server knows it by"
        )
    return found[0]


async def _facts(api: Api, name: str) -> EngineFacts:
    card = await model_card(api, name)
    stated = next(filter(None, (positive(card.get(key)) for key in WINDOW_KEYS)), None)
    settings = {"stated_window": stated}
    window = stated or DEFAULT_WINDOW
    return EngineFacts(None, 0, window, settings, "openai", card["id"], prefix_cache=False)
