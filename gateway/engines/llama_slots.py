"""Which of a llama.cpp server's slots each draft call runs in. A slot caches one context."""

import random
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from spectre.gateway.engines.common import intern_prompt

IDLE_SECONDS = 2.0  # a sequence that makes no call for so long gives way to one that has no slot
OBSERVATION_SECONDS = 1.0  # how long a poll of the slots stays valid
ROLLBACK_MARGIN = 128  # tokens or characters at a context's end that a rollback may replace

Context = Sequence[int] | str


@dataclass
class SlotLease:
    """One slot that draft calls may use, and what its KV cache holds."""

    slot: int
    sequence: Hashable | None = None
    salt: str | None = None  # of what the slot holds; None where that is not known
    head: Context = ()
    calls: int = 0  # running now
    last_used: float = 0.0

    def holds(self, context: Context, salt: str) -> bool:
        size = min(len(self.head), len(context))
        return salt == self.salt and self.head[:size] == context[:size]

    def keep(self, context: Context, salt: str) -> None:
        self.salt = salt
        head = context[: max(len(context) - ROLLBACK_MARGIN, (len(context) + 1) // 2)]
        self.head = intern_prompt(head) if isinstance(head, array) else head


class SlotAllocator:
    """Leases out the upper half of the slots, since the server prefers the lower for its users."""

    def __init__(self, slots: int) -> None:
        self._slots = range(slots - 1, -1, -1)
        self._leases = [SlotLease(slot) for slot in self._slots[: max(1, slots // 2)]]
        self._native_slots: set[int] = set()
        self._observed_at = 0.0

    def observe_native(self, slots: set[int], now: float) -> None:
        """Records the slots that run requests of the tail's own users."""
        self._native_slots = slots
        self._observed_at = now

    def observe_other_gateways(self, slots: set[int]) -> None:
        """Another gateway drafted in these last. A coin toss decides which of the two moves."""
        for lease in [lease for lease in self._leases if lease.slot in slots]:
            spare = [other for other in self._leases if other.sequence is None and not other.calls]
            if lease.sequence is not None and spare and random.random() < 0.5:
                other = random.choice(spare)
                lease.slot, other.slot = other.slot, lease.slot
                lease.salt = other.salt = None

    def find(
        self, sequence: Hashable | None, context: Context, salt: str, now: float
    ) -> SlotLease | None:
        """Returns the lease to use, or None: sequences that shared a slot would evict each other.

        A call by text has no sequence, and goes where its text has been.
        """
        own = [
            lease for lease in self._leases if sequence is not None and lease.sequence == sequence
        ]
        choices = own or [lease for lease in self._leases if _is_free(lease, now)]
        if not choices:
            return None

        def cost(lease: SlotLease) -> tuple[bool, int, bool, float]:
            is_cold = not lease.holds(context, salt)
            return lease.sequence is not None, lease.calls, is_cold, lease.last_used

        lease = min(choices, key=cost)
        lease.sequence = sequence
        lease.last_used = now
        return lease if self._avoid_native(lease, now) else None

    def release(self, sequence: Hashable) -> None:
        for lease in self._leases:
            if lease.sequence == sequence:
                lease.sequence = None

    def _avoid_native(self, lease: SlotLease, now: float) -> bool:
        """A user's request may land in any idle slot. It keeps that one, and we take another."""
        if now - self._observed_at > OBSERVATION_SECONDS or lease.slot not in self._native_slots:
            return True
        unavailable = self._native_slots | {other.slot for other in self._leases}
        lease.salt = None
        lease.slot = next((slot for slot in self._slots if slot not in unavailable), lease.slot)
        return lease.slot not in self._native_slots


def _is_free(lease: SlotLease, now: float) -> bool:
    return lease.sequence is None or (not lease.calls and now - lease.last_used > IDLE_SECONDS)
