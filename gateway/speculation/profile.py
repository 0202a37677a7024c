"""One target and one tail in figures: what `bench` and shadow mode write, and `plan` reads.

Users keep these files. A release may add fields that have defaults; anything else needs a new
FORMAT, and a way to read the old one. docs/tools.md describes the fields.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

FORMAT = 1

Size = Annotated[int, Meta(ge=1, le=1 << 20)]
Share = Annotated[float, Meta(ge=0, le=1)]
Millis = Annotated[float, Meta(ge=0, le=3_600_000)]
StepMillis = Annotated[float, Meta(ge=0.001, le=3_600_000)]


class CallTime(Struct, frozen=True):
    overhead_ms: Millis
    token_ms: Millis


class Profile(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    target: str = "target"
    tail: str = "tail"
    step_ms: Annotated[dict[Size, StepMillis], Meta(min_length=1)]  # by rows
    widths: Annotated[tuple[Size, ...], Meta(min_length=1)] = (1, 2, 3, 4, 5, 6, 7, 8)
    call_ms: Annotated[dict[Size, CallTime], Meta(min_length=1)]  # by the sequences in a call
    seats: Size | None = None  # sequences that one tail drafts for at once
    acceptance: Share  # of the tail's first choice, where all before it was right
    copied: Share = 0.0  # tokens of an answer that a lookup would have had right
    confidences: bool = True  # the tail says how sure it is
    round_trip_ms: Millis = 1.0  # between the target and the gateway
    # Where the two share hardware: the share by which a working tail lengthens those steps.
    interference: Share = 0.0
    # The target's own drafter, such as an EAGLE3 head. Its time is part of every step's.
    local_length: Annotated[int, Meta(ge=0, le=62)] = 0  # tokens that it drafts; 0: there is none
    local_acceptance: Share = 0.0  # of each, where all before it was right
    local_agreement: Share | None = None  # the same, of the tokens that the tail has right
    branch_token_ms: Millis | None = None  # that each adds to a call; None: it drafts no branches
    assumptions: tuple[str, ...] = ()  # what in here was not measured

    def __post_init__(self) -> None:
        if 1 not in self.widths:
            raise ValueError("`widths` must hold 1, the plain step")

    def step(self, rows: float) -> float:
        """In seconds."""
        return _interpolate(self.step_ms, rows) / 1000

    def call(self, sequences: float, tokens: int) -> float:
        """In seconds."""
        times = {size: c.overhead_ms + tokens * c.token_ms for size, c in self.call_ms.items()}
        return _interpolate(times, sequences) / 1000


def _interpolate(points: Mapping[int, float], at: float) -> float:
    """Level below the first point. Past the last it keeps the slope of the last doubling."""
    sizes = sorted(points)
    index = bisect_left(sizes, at)
    if index == 0 or len(sizes) == 1:
        return points[sizes[0]]
    if index < len(sizes):
        low, high = sizes[index - 1], sizes[index]
        return points[low] + (points[high] - points[low]) * (at - low) / (high - low)
    high = sizes[-1]
    low = max((size for size in sizes if 2 * size <= high), default=sizes[0])
    return points[high] + max(0.0, points[high] - points[low]) * (at - high) / (high - low)
