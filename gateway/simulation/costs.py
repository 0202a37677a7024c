"""What a simulated target, tail and link take, in seconds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from spectre.gateway.speculation.profile import Profile
from spectre.gateway.speculation.widths import is_padded


@dataclass(frozen=True)
class Costs:
    step: Callable[[float], float]  # by rows
    call: Callable[[float, int], float]  # by sequences and tokens
    widths: Sequence[int]
    padded: bool
    round_trip: float  # of the link
    max_sequences: int | None = None  # that one tail drafts for at once
    confidences: bool = True  # the tail gives them, and its second choices
    serial: bool = False  # the tail takes one call at a time; else its calls share passes
    local_length: int = 0  # of the target's own drafts
    branch_token: float | None = None  # what each adds to a call; None: the tail drafts no branches
    # By the number of prompts. An engine does nothing else meanwhile.
    target_prefill: Callable[[int], float] = lambda _: 0.0
    tail_prefill: Callable[[int], float] = lambda _: 0.0

    @classmethod
    def of(cls, profile: Profile) -> Self:
        """A profile describes decoding, so prefills take no time."""
        narrowest = 1 + profile.local_length
        widths = sorted({narrowest, *(width for width in profile.widths if width > narrowest)})
        return cls(
            cache(profile.step),
            cache(profile.call),
            widths,
            is_padded(widths),
            profile.round_trip_ms / 1000,
            profile.seats,
            profile.confidences,
            local_length=profile.local_length,
            branch_token=profile.branch_token_ms and profile.branch_token_ms / 1000,
        )
