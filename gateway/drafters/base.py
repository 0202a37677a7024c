"""The interface of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

DRAFT_PRIORITY = 1 << 30  # on SGLang the larger wins


class DrafterError(Exception):
    """The text names the cause, and holds nothing of any prompt."""


class DraftRejected(DrafterError):
    """The tail is well, but refuses this request."""


@dataclass(frozen=True)
class EngineFacts:
    fingerprint: str
    vocab_size: int
    window: int  # prompt and answer together, in tokens
    settings: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Request:
    stream: int
    continuation: Sequence[int]  # all that follows the prompt
    count: int


@dataclass(frozen=True, slots=True)
class Guess:
    tokens: tuple[int, ...]
    confidences: tuple[float, ...] = ()  # the drafter's probability for each, where it gives them


class Drafter(Protocol):
    """Greedy guesses, in the target's token ids."""

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None: ...

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        """One call for all requests. Cancelling the task cancels the work."""

    def close(self, stream: int) -> None: ...
