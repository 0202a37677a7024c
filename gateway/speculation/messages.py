"""What the controller is told, beside the link's own messages, and what it asks for."""

from collections.abc import Hashable, Sequence
from typing import Literal

from msgspec import Struct

from spectre.engine_patches.protocol import Closed, Draft, Opened, Verdict
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lending.scheduler import QueuedCall

Mode = Literal["auto", "hybrid", "ordinary", "parallel"]

MAX_SEQUENCES = 8192  # further ones are decoded without drafts
PREFILL_SECONDS = 0.1  # what a call that prefills prompts is taken to need
MAX_PREFILLS = 4  # such calls in flight on one tail; further prompts share the next


class Settings(Struct, frozen=True):
    mode: Mode = "auto"
    length: int | None = None  # of every draft, in place of a choice
    lookup: bool = True  # counts only in `auto`


class Drafted(Struct, frozen=True):
    call: int
    results: dict[int, DraftResult]  # by sequence
    seconds: float  # without the time in the draft scheduler's queue


class CallFailed(Struct, frozen=True):
    call: int
    rejected: bool = False  # the tail is well, but will not draft for these sequences


class Dropped(Struct, frozen=True):
    """The call was still in the draft scheduler's queue when its step ended."""

    call: int


class TailCapacity(Struct, frozen=True):
    """What a tail's draft scheduler lets this target have."""

    tail: str
    max_sequences: int = MAX_SEQUENCES  # that may keep their prefix there
    tokens: int = 1 << 40  # in all of those
    window: int = 1 << 40  # the most that one of them takes
    busy: bool = False  # calls may be held back, so the target should not wait for one
    shared: bool = False  # its own users are about, so a long shot is not worth its time
    draining: bool = False  # no new sequences
    max_rows: int = 0  # sequences and branches in one call; 0: it drafts no branches


class Tails(Struct, frozen=True):
    """The tails that can draft now."""

    capacities: tuple[TailCapacity, ...]


class Predicted(Struct, frozen=True):
    """What the client expects the answer to be."""

    sequence: int
    tokens: Sequence[int]


class Owned(Struct, frozen=True):
    """Comes before a sequence is opened, if it may use its tenant's earlier answers."""

    sequence: int
    tenant: Hashable


class Call(Struct, frozen=True):
    call: int
    tail: str
    requests: tuple[DraftRequest, ...]
    longest: int  # of their counts
    prefill: bool = False  # the tail has yet to prefill these prompts
    seconds: float = 0.0  # expected
    worth: float = 0.0  # the target's seconds that it is expected to save
    branches: int = 0  # of all requests together
    awaited: bool = False  # the target waits for it

    def queued(self, target: Hashable) -> QueuedCall:
        seconds = PREFILL_SECONDS if self.prefill or not self.seconds else self.seconds
        size = len(self.requests)
        return QueuedCall(target, size, self.longest, seconds, self.worth, self.prefill)


class Cancel(Struct, frozen=True):
    call: int
    late: bool = False  # else its sequences have ended


class Send(Struct, frozen=True):
    drafts: tuple[Draft, ...]


class DraftStats(Struct, frozen=True):
    """Counts for the metrics, about one source's drafts."""

    source: str
    offered: int = 0
    accepted: int = 0
    late: int = 0
    rollbacks: int = 0


Event = Opened | Verdict | Closed | Drafted | CallFailed | Dropped | Tails | Predicted | Owned
Command = Call | Cancel | Send | DraftStats
