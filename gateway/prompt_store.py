"""The prompts of all links in one process: one copy of each, and a bound on their sum."""

from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from spectre.engine_patches.protocol import Count, ProtocolError

from .speculation.lookup import SharedTokens
from .speculation.reasons import Reason

MAX_TOKENS = 1 << 24  # in distinct prompts, and in answers
MAX_PROMPT_TOKENS = 1 << 20  # a longer one could not be decoded without stalling other streams

_ARRAY_32 = 0xDD  # MessagePack's marker of an array whose length takes four bytes
_decode = msgspec.msgpack.Decoder(list[Count]).decode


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

    def acquire(self, encoded: msgspec.Raw) -> Prompt | Reason:
        """Decodes a prompt unless it is held already. `release` has to follow."""
        data = memoryview(encoded)
        if data[0] == _ARRAY_32 and int.from_bytes(data[1:5]) > MAX_PROMPT_TOKENS:
            return "prompt_too_long"
        digest = blake2b(data, digest_size=16).digest()
        if self.room < 0:
            return "memory_limit"
        if (prompt := self._prompts.get(digest)) is None:
            try:
                ids = _decode(data)
            except msgspec.DecodeError as error:
                raise ProtocolError(f"malformed prompt: {error}") from None
            if len(ids) > self.room:
                return "memory_limit"
            prompt = self._prompts[digest] = Prompt(SharedTokens.of(ids), digest)
            self._prompt_tokens += len(ids)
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
