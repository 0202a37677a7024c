"""A known engine, made to draft by text."""

from collections.abc import Sequence
from dataclasses import replace

from spectre.gateway.engines.base import Completion, Drafter, DrafterError, Engine, Load, Messages


class TextOnly:
    """Its calls keep their salts, priorities and slots, which a plain OpenAI call would lose."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.facts = replace(
            engine.facts, fingerprint=None, vocab_size=0, kind="openai", plugin=False
        )

    def drafter(self) -> Drafter:
        raise DrafterError("with `engine: openai` it takes only text")

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        return await self._engine.complete(text, count, cache_salt)

    async def unchanged(self) -> bool:
        return await self._engine.unchanged()

    async def load(self) -> Load | None:
        load = await self._engine.load()
        if self._engine.facts.hazards != self.facts.hazards:  # llama.cpp's shows in its load
            self.facts = replace(self.facts, hazards=self._engine.facts.hazards)
        return load

    async def tokenize(self, text: str) -> list[int]:
        return await self._engine.tokenize(text)

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        return await self._engine.detokenize(runs)

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        return await self._engine.render(messages, thinking)
