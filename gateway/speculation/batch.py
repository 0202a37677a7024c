"""The sequences that one tail drafts for, and how far their round is."""

from dataclasses import dataclass, field

from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.sequence import SequenceState

Sequences = dict[int, SequenceState]  # by number


@dataclass(slots=True, eq=False)
class Batch:
    """A tail has one draft call in flight at a time, which all of these sequences share.

    So they cannot split into groups whose calls queue behind each other.
    """

    capacity: TailCapacity | None  # None for the sequences that have no tail
    sequences: Sequences = field(default_factory=dict)
    unprefilled: Sequences = field(default_factory=dict)  # those of them that are not DRAFTING
    changed: Sequences = field(default_factory=dict)  # those that the target may need news of
    tokens: int = 0  # that they take of the tail's KV pool

    due: bool = False  # a draft call may start, as soon as none is in flight
    # Since the target last began to step or to wait:
    called: bool = False
    call_seconds: float = 0.0
    awaited_seconds: float = 0.0  # of the calls that the running step waited for

    @property
    def room_for_branches(self) -> int:
        """Most branches are never used, so only an idle tail is asked for any."""
        if not (capacity := self.capacity) or capacity.busy or capacity.shared:
            return 0
        return max(0, min(capacity.max_rows, capacity.max_sequences) - len(self.sequences))

    def begin_round(self) -> None:
        self.due = True
        self.changed = self.sequences.copy()
        self.begin_step()

    def begin_step(self) -> None:
        self.called = False
        self.call_seconds = 0.0
