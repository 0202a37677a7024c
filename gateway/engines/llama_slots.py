"""Which of a llama.cpp server's slots each draft call runs in. A slot caches one context."""

import random
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from spectre.gateway.engines.common import shared

IDLE_SECONDS = 2.0  # a stream that makes no call for so long gives way to one that has no slot
TAKEN_SECONDS = 1.0  # how long a look at the slots is believed
LOOSE_END = 128  # tokens or characters at a context's end that a rollback may replace

Context = Sequence[int] | str


@dataclass
class Lane:
    """The right to one slot."""

    slot: int
    stream: Hashable | None = None
    salt: str | None = None  # of what the slot holds; None where that is not known
    head: Context = ()
    calls: int = 0  # running now
    used: float = 0.0

    def holds(self, context: Context, salt: str) -> bool:
        size = min(len(self.head), len(context))
        return salt == self.salt and self.head[:size] == context[:size]

    def keep(self, context: Context, salt: str) -> None:
        self.salt = salt
        head = context[: max(len(context) - LOOSE_END, (len(context) + 1) // 2)]
        self.head = shared(head) if isinstance(head, array) else head


class Lanes:
    """Half of the slots, from the top: of two that suit a user's request, it gets the lower."""

    def __init__(self, slots: int) -> None:
        self._slots = range(slots - 1, -1, -1)
        self._lanes = [Lane(slot) for slot in self._slots[: max(1, slots // 2)]]
        self._taken: set[int] = set()
        self._seen = 0.0

    def saw_taken(self, slots: set[int], now: float) -> None:
        """These run requests of the tail's own users."""
        self._taken, self._seen = slots, now

    def saw_borrowed(self, slots: set[int]) -> None:
        """Another gateway drafted in these last. Chance decides which of the two moves on."""
        for lane in [lane for lane in self._lanes if lane.slot in slots]:
            spare = [other for other in self._lanes if other.stream is None and not other.calls]
            if lane.stream is not None and spare and random.random() < 0.5:
                other = random.choice(spare)
                lane.slot, other.slot = other.slot, lane.slot
                lane.salt = other.salt = None

    def find(self, stream: Hashable | None, context: Context, salt: str, now: float) -> Lane | None:
        """None where it has to wait: streams that shared a slot would be read anew in each call.

        A call by text has no stream, and goes where its text has been.
        """
        own = [lane for lane in self._lanes if stream is not None and lane.stream == stream]
        choices = own or [lane for lane in self._lanes if _is_free(lane, now)]
        if not choices:
            return None
        lane = min(
            choices,
            key=lambda x: (x.stream is not None, x.calls, not x.holds(context, salt), x.used),
        )
        lane.stream, lane.used = stream, now
        return lane if self._make_way(lane, now) else None

    def release(self, stream: Hashable) -> None:
        for lane in self._lanes:
            if lane.stream == stream:
                lane.stream = None

    def _make_way(self, lane: Lane, now: float) -> bool:
        """A user's request may land in any idle slot. It keeps that one, and we take another."""
        if now - self._seen > TAKEN_SECONDS or lane.slot not in self._taken:
            return True
        barred = self._taken | {other.slot for other in self._lanes}
        lane.salt = None
        lane.slot = next((slot for slot in self._slots if slot not in barred), lane.slot)
        return lane.slot not in self._taken


def _is_free(lane: Lane, now: float) -> bool:
    return lane.stream is None or (not lane.calls and now - lane.used > IDLE_SECONDS)
