"""Base classes for the engines' HTTP clients."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import aiohttp

from spectre.engine_patches import protocol
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import common, http
from spectre.gateway.engines.base import (
    Drafter,
    DrafterError,
    DraftRejected,
    DraftSteps,
    EngineFacts,
    Load,
    Messages,
)


class HttpEngine:
    def __init__(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, facts: EngineFacts, name: str = ""
    ) -> None:
        self.facts = facts
        self._session, self._endpoint = session, endpoint
        self._name = name  # the config's name for the model, on a server that may have several
        self._fetch = partial(http.fetch, session, endpoint)


class TextEngine(HttpEngine):
    """A server that takes only text, and has no route for its tokens or its load."""

    def drafter(self, draft_steps: DraftSteps | None = None) -> Drafter:
        raise DrafterError("it takes only text")

    async def load(self) -> Load | None:
        return None

    async def tokenize(self, text: str) -> list[int]:
        raise DrafterError("it has no route that tokenizes: give this model a `tokenizer`")

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        raise DrafterError("it has no route that detokenizes: give this model a `tokenizer`")


class TokenizingEngine(HttpEngine, ABC):
    """A server with the /tokenize route of SGLang and vLLM."""

    async def tokenize(self, text: str) -> list[int]:
        return await _tokenize(self._session, self._endpoint, text)

    @abstractmethod
    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]: ...

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        body = common.chat_body(messages, thinking)
        try:
            reply = await self._fetch("/tokenize", body, http.Tokens)
        except (DraftRejected, http.NotOffered):
            return None
        return (await self.detokenize([reply.tokens]))[0]

    async def _embeddable_ids(self, text: str) -> list[int]:
        """Tokenizes a prompt, and drops the ids that the model has no embedding for."""
        reply = await self._fetch("/tokenize", {"prompt": text}, http.Tokens)
        return common.drop_out_of_vocab(reply.tokens, self.facts.vocab_size) or [0]


async def probe_fingerprint(session: aiohttp.ClientSession, endpoint: Endpoint) -> str:
    return protocol.fingerprint(await _tokenize(session, endpoint, protocol.FINGERPRINT_TEXT))


async def _tokenize(session: aiohttp.ClientSession, endpoint: Endpoint, text: str) -> list[int]:
    body = {"prompt": text, "add_special_tokens": False}
    return (await http.fetch(session, endpoint, "/tokenize", body, http.Tokens)).tokens
