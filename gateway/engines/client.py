"""Base classes for the engines' HTTP clients."""

from spectre.engine_patches import protocol
from spectre.gateway.engines import common
from spectre.gateway.engines.base import Engine, EngineFacts, Messages
from spectre.gateway.engines.http import REFUSALS, Api, Count


class HttpEngine(Engine):
    def __init__(self, api: Api, facts: EngineFacts, name: str = "") -> None:
        self.facts = facts
        self._api = api
        self._name = name  # the config's name for the model, on a server that may have several


class TokenizingEngine(HttpEngine):
    """A server with the /tokenize route of SGLang and vLLM."""

    async def tokenize(self, text: str) -> list[int]:
        return await _tokenize(self._api, text)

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
