"""Base classes for the engines' HTTP clients."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from spectre.engine_patches import protocol
from spectre.gateway.engines import common
from spectre.gateway.engines.base import (
    Drafter,
    DrafterError,
    DraftSteps,
    EngineFacts,
    Load,
    Messages,
)
from spectre.gateway.engines.http import REFUSALS, Api, Count


class HttpEngine:
    def __init__(self, api: Api, facts: EngineFacts, name: str = "") -> None:
        self.facts = facts
        self._api = api
        self._name = name  # the config's name for the model, on a server that may have several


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
        return await _tokenize(self._api, text)

    @abstractmethod
    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]: ...

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        body = common.chat_body(messages, thinking)
        try:
            ids = await token_ids(self._api, body)
        except REFUSALS:
            return None
        return (await self.detokenize([ids]))[0]

    async def _embeddable_ids(self, text: str) -> list[int]:
        """Tokenizes a prompt, and drops the ids that the model has no embedding for."""
        ids = await token_ids(self._api, {"prompt": text})
        return common.drop_out_of_vocab(ids, self.facts.vocab_size) or [0]


async def probe_fingerprint(api: Api) -> str:
    return protocol.fingerprint(await _tokenize(api, protocol.FINGERPRINT_TEXT))


async def _tokenize(api: Api, text: str) -> list[int]:
    return await token_ids(api, {"prompt": text, "add_special_tokens": False})


async def token_ids(api: Api, body: object) -> list[int]:
    return await api.field("/tokenize", body, "tokens", list[Count])
