"""All that the proxy knows of speculation and shadow mode. Only generation requests reach them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, slots=True)
class RequestHints:
    """What a request says that helps drafting, and that its target will not tell the link."""

    prediction: str = field(default="", repr=False)  # what the client expects the answer to be
    tenant: bytes = b""  # whose earlier answers it may use; empty: nobody's


NO_HINTS = RequestHints()


@dataclass(slots=True)
class Attempt:
    """What to do for a request while it is on one replica. A retry is another attempt."""

    tag: str | None = None  # is sent as a header, and makes the target ask for drafts
    on_token: Callable[[], None] | None = None  # for each read of a stream from its first token on
    on_end: list[Callable[[], None]] = field(default_factory=list)


class AnswerObserver(Protocol):
    """Sees one request's answer, whichever attempt gets it, after the client has been sent it."""

    def on_head(self, content_type: bytes) -> None:
        """Called only for a 200."""

    def on_content(self, content: bytes, in_flight: int) -> None:
        """`in_flight` counts the replica's open requests."""

    def on_end(self, whole: bool) -> None:
        """Always called, also if no engine answered."""


@dataclass(frozen=True)
class Hooks:
    """Each function returns None for a request that it has no use for."""

    # Takes the model, the replica's URL, and the hints if the request is to get drafts.
    begin_attempt: Callable[[str, str, RequestHints | None], Attempt | None]
    # Takes a sampled request's model, its route, and a function that gives its first N bytes.
    observe_answer: Callable[[str, str, Callable[[int], bytes]], AnswerObserver | None]
    draft_priority: int  # a client of a tail may not ask for this priority, or a higher one
