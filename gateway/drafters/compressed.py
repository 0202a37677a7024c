"""Shows a drafter a shortened prompt. The target always has all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre.compression.head_tail import head_and_tail

from .. import config
from ..vocabulary.base import Vocabulary
from .base import Drafter, Guess, Request


@dataclass(frozen=True, slots=True)
class Pace:
    """What has been measured of one target and one tail. None: not yet."""

    tail_prefill: float | None = None  # tokens a second
    target_prefill: float | None = None
    target_step: float | None = None  # seconds
    tail_token: float | None = None  # seconds for a draft token
    cache_tokens: int | None = None  # the most that one stream should keep in the tail's KV pool


class Compressor:
    """One for each target model."""

    def __init__(self, settings: config.Compression) -> None:
        self.settings = settings

    async def close(self) -> None:
        """Ends any worker process."""


class Compressed:
    def __init__(
        self,
        drafter: Drafter,
        compressor: Compressor,
        vocabulary: Vocabulary | None,
        window: int,
        pace: Callable[[], Pace],
    ) -> None:
        self._drafter, self._window = drafter, window

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        budget = max(2048, len(prompt) // 10)
        if min(budget, len(prompt)) >= self._window:
            budget = self._window * 3 // 4
        self._drafter.open(stream, head_and_tail(prompt, budget), cache_salt)

    def close(self, stream: int) -> None:
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        return await self._drafter.draft(requests)
