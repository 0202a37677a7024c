"""Why a sampled answer is not replayed, and the limits on one that is."""

from typing import Annotated, Literal

from msgspec import Meta

Reason = Literal[
    "route",
    "failed",
    "unreadable",
    "too_large",
    "too_short",
    "batch",
    "media",
    "stored",
    "tools",
    "reasoning",
    "untokenized",
    "no_drafter",
    "backlog",
    "interrupted",
]

MAX_BYTES = 2 << 20  # of a request, of a whole answer, and of one event
MAX_TOKENS = 2048  # of an answer: the rest is not replayed
MAX_CHARACTERS = 8 * MAX_TOKENS

Ids = list[Annotated[int, Meta(ge=0, lt=1 << 21)]]


class Skip(Exception):
    """It cannot be replayed. The text holds nothing of the prompt or the answer."""

    def __init__(self, reason: Reason, why: str = "") -> None:
        super().__init__(reason, why)  # so that it can be pickled
        self.reason, self.why = reason, why

    def __str__(self) -> str:
        return self.why or self.reason
