"""The prompts of all links in one process: one copy of each, and a bound on their sum."""

from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from spectre.gateway.runtime import prompt_decoding
from spectre.gateway.speculation.lookup import SharedTokens
from spectre.gateway.speculation.reasons import Reason

MAX_TOKENS = 1 << 24  # in distinct prompts, and in answers
MAX_PROMPT_TOKENS = 1 << 20  # one search of a longer one would stall other streams


@dataclass(slots=True)
class Prompt:
    tokens: SharedTokens
    digest: bytes
    users: int = 0


class PromptStore:
    def __init__(self) -> None:
        self._prompts: dict[bytes, Prompt] = {}
        self._answers: dict[Hashable, int] = {}  # tokens, by link
        self._prompt_tokens = 0

    @property
    def room(self) -> int:
        """Tokens. Answers grow, so it can be negative."""
        return MAX_TOKENS - self._prompt_tokens - sum(self._answers.values())

    async def acquire(self, encoded: msgspec.Raw) -> Prompt | Reason:
        """Decodes a prompt unless it is held already. `release` has to follow."""
        data = memoryview(encoded)
        if (length := prompt_decoding.length(data)) > MAX_PROMPT_TOKENS:
            return "prompt_too_long"
        digest = blake2b(data, digest_size=16).digest()
        prompt = self._prompts.get(digest)
        if self.room < (0 if prompt else length):
            return "memory_limit"
        if prompt is None:
            tokens = await prompt_decoding.decode(data)
            prompt = self._prompts.setdefault(digest, Prompt(tokens, digest))  # or another link's
        if not prompt.users:
            self._prompt_tokens += length
        prompt.users += 1
        return prompt

    def release(self, prompt: Prompt) -> None:
        prompt.users -= 1
        if not prompt.users:
            del self._prompts[prompt.digest]
            self._prompt_tokens -= len(prompt.tokens)

    def set_answers(self, link: Hashable, tokens: int) -> None:
        """What all open answers on that link hold now."""
        self._answers[link] = tokens
        if not tokens:
            del self._answers[link]
