"""What the gateway learns as it goes: acceptance, the target's step time, a tail's draft time."""

import math
from bisect import bisect_left
from dataclasses import dataclass


@dataclass(slots=True)
class Acceptance:
    """The chance that a guessed token is right, given that the guess was right up to it."""

    memory: int  # in tokens
    right: float = 0.0
    judged: float = 0.0

    def observe(self, right: int, wrong: int) -> None:
        keep = (1 - 1 / self.memory) ** (right + wrong)
        self.right = self.right * keep + right
        self.judged = self.judged * keep + right + wrong

    def rate(self, prior: float, weight: float) -> float:
        return (self.right + prior * weight) / (self.judged + weight)


def _bucket(size: float) -> int:
    """Exact up to 8, then three to each doubling."""
    if size <= 8:
        return max(1, round(size))
    return round(2 ** (round(3 * math.log2(size)) / 3))


class StepTime:
    """Seconds per step by rows, as a curve times a scale.

    The context's length and the machine's other work move all widths together and quickly. Kept
    in the scale, they do not make a width that was last tried a while ago look better or worse.
    """

    def __init__(self) -> None:
        self._curve: dict[int, float] = {}
        self._visits: dict[int, int] = {}
        self._scale = 1.0
        self._last = 0

    def __bool__(self) -> bool:
        return bool(self._curve)

    def observe(self, rows: int, seconds: float) -> None:
        bucket, seconds = _bucket(rows), max(seconds, 1e-6)
        known = self._curve.setdefault(bucket, seconds / self._scale)
        ratio = min(seconds / (known * self._scale), 1.5)  # a stall says little about the next
        if bucket == self._last:
            self._scale *= ratio**0.3
        else:
            self._visits[bucket] = visits = self._visits.get(bucket, 0) + 1
            self._curve[bucket] *= ratio ** max(0.1, 1 / visits)
            self._scale *= ratio**0.1
        self._last = bucket

    def predict(self, rows: float) -> float:
        """Outside what was seen it is hopeful, which gets those widths tried."""
        sizes = sorted(self._curve)
        at = bisect_left(sizes, rows)
        if at == len(sizes):
            return self._curve[sizes[-1]] * self._scale
        above = min(self._curve[size] for size in sizes[at:])  # more rows are never cheaper
        if at == 0:
            return above * min(1.0, _bucket(rows) / sizes[0]) * self._scale
        below = min(self._curve[sizes[at - 1]], above)
        share = (rows - sizes[at - 1]) / (sizes[at] - sizes[at - 1])
        return (below + (above - below) * share) * self._scale


class DraftTime:
    """Seconds per draft token by sequences in the call, with its overhead and the network."""

    def __init__(self) -> None:
        self._by_batch: dict[int, float] = {}

    def observe(self, batch: int, tokens: int, seconds: float) -> None:
        sample = max(seconds, 1e-6) / tokens
        known = self._by_batch.setdefault(_bucket(batch), sample)
        # A call may have queued behind someone's prefill, so one sample moves it only so far.
        self._by_batch[_bucket(batch)] = known * min(sample / known, 2.0) ** 0.25

    def predict(self, batch: float) -> float:
        if not self._by_batch:
            return 0.0
        return self._by_batch[min(self._by_batch, key=lambda size: abs(size - batch))]
