"""What the core is told, beside the link's own messages, and what it asks for."""

from typing import Literal

from msgspec import Struct

from spectre.engine_patches.protocol import Closed, Draft, Opened, Verdict

Mode = Literal["auto", "ordinary", "parallel"]


class Drafted(Struct, frozen=True):
    """A call's reply: for each sequence the tokens, and the probability that it gave each."""

    call: int
    tokens: dict[int, tuple[int, ...]]
    seconds: float
    confidences: dict[int, tuple[float, ...]] = {}


class CallFailed(Struct, frozen=True):
    call: int
    rejected: bool = False  # the tail is well, but will not draft for these sequences


class TailsChanged(Struct, frozen=True):
    """The tails that can draft now."""

    tails: tuple[str, ...]


class Ask(Struct, frozen=True):
    sequence: int
    continuation: tuple[int, ...]  # the answer so far, then the guess so far
    count: int


class Call(Struct, frozen=True):
    call: int
    tail: str
    asks: tuple[Ask, ...]


class Cancel(Struct, frozen=True):
    call: int


class Send(Struct, frozen=True):
    drafts: tuple[Draft, ...]


class Tally(Struct, frozen=True):
    """Counts for the metrics, about one tail's guesses."""

    tail: str
    offered: int = 0
    accepted: int = 0
    late: int = 0
    rollbacks: int = 0


Event = Opened | Verdict | Closed | Drafted | CallFailed | TailsChanged
Command = Call | Cancel | Send | Tally
