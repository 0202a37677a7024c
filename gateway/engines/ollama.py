"""An Ollama server, through /api/generate. It drafts by text.

Its /v1/completions puts the prompt in the chat template, so the model would answer a context
where it should continue it.
"""

import re
from typing import Any

import msgspec

from spectre.gateway.engines import common
from spectre.gateway.engines.base import Completion, DrafterError, EngineFacts, Messages
from spectre.gateway.engines.client import HttpEngine
from spectre.gateway.engines.http import DRAFT_TIMEOUT, REFUSALS, Api, positive
from spectre.gateway.engines.openai import DEFAULT_WINDOW

# Whatever is left out here, it takes from the Modelfile. An option of the runner, such as
# num_ctx, must stay out: a value unlike its users' would make it load the model again.
_GREEDY = {
    "temperature": 0,
    "top_k": 1,
    "top_p": 1,
    "min_p": 0,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "stop": [],
}
_NUM_CTX = re.compile(r"^num_ctx +(\d{1,9})$", re.MULTILINE)


class _Tag(msgspec.Struct):
    name: str
    digest: str


class _Shown(msgspec.Struct):
    parameters: str = ""
    model_info: dict[str, Any] | None = None


class _Logprob(msgspec.Struct):
    token: str
    logprob: float


class _Generated(msgspec.Struct):
    response: str
    logprobs: list[_Logprob] = []
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int = 0
    eval_count: int = 0


class _Debug(msgspec.Struct, frozen=True):
    rendered_template: str = ""


class _Rendered(msgspec.Struct):
    debug: _Debug = msgspec.field(default=_Debug(), name="_debug_info")


class OllamaEngine(HttpEngine):
    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        body = self._body(count) | {"prompt": text, "raw": True, "logprobs": True}
        body["truncate"] = False  # a context that it cut anew in each call would never be cached
        reply = await self._api.fetch("/api/generate", body, _Generated, DRAFT_TIMEOUT)
        pieces = [entry.token for entry in reply.logprobs]
        logprobs = [entry.logprob for entry in reply.logprobs]
        cached = reply.prompt_eval_cached_count
        usage = common.clamp_usage(reply.prompt_eval_count, cached, reply.eval_count)
        return common.completion(reply.response, count, pieces, logprobs, usage)

    async def unchanged(self) -> bool:
        tag = await _find_model(self._api, self._name)
        return (tag.name, tag.digest) == (self.facts.model, self.facts.settings["digest"])

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        """A release without this field writes one token, and gives no prompt."""
        body = self._body(1) | {"messages": list(messages), "_debug_render_only": True}
        try:
            reply = await self._api.fetch("/api/chat", body, _Rendered, DRAFT_TIMEOUT)
        except REFUSALS:
            return None
        return reply.debug.rendered_template or None

    def _body(self, count: int) -> dict[str, Any]:
        return {
            "model": self.facts.model,
            "stream": False,
            "think": False,  # or it would move reasoning out of the response
            "options": _GREEDY | {"num_predict": count},
        }


async def probe(api: Api, name: str) -> OllamaEngine:
    """Loads no model."""
    await api.field("/api/version", None, "version", str)
    tag = await _find_model(api, name)
    shown = await api.fetch("/api/show", {"model": tag.name}, _Shown)
    info = shown.model_info or {}
    trained = positive(info.get(f"{info.get('general.architecture')}.context_length"))
    stated = positive(int(found[1])) if (found := _NUM_CTX.search(shown.parameters)) else None
    window = stated or DEFAULT_WINDOW
    settings = {"stated_window": stated, "digest": tag.digest}
    facts = EngineFacts(None, 0, min(window, trained or window), settings, "ollama", tag.name)
    return OllamaEngine(api, facts, name)


async def _find_model(api: Api, name: str) -> _Tag:
    """The one with this name, or else its only one."""
    tags = await api.field("/api/tags", None, "models", list[_Tag])
    names = name.lower(), f"{name.lower()}:latest"
    found = [tag for tag in tags if tag.name.lower() in names] or tags
    if len(found) != 1:
        raise DrafterError(
            f"/api/tags lists {len(found)} models, and none is {name!r}: give this model the"
            " name that Ollama knows it by"
        )
    return found[0]
