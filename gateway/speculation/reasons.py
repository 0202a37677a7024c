"""Why a sequence has no drafts. docs/speculation.md explains each reason."""

from collections.abc import Mapping
from typing import Literal

from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import Track

Reason = Literal[
    "not_announced",
    "sequence_limit",
    "memory_limit",
    "prompt_too_long",
    "batch_too_large",
    "not_worth_it",
    "no_drafter",
    "no_match",
    "no_seat",
    "rejected",
    "prefilling",
    "tail_busy",
    "no_guess",
    "late",
]

RECENT_TOKENS = 16  # a sequence has drafts if one was verified within so many tokens


def why_no_drafts(
    track: Track, offers: Mapping[str, TailCapacity], planner: Planner
) -> Reason | None:
    """None if it has drafts, or if nothing keeps its first one from coming."""
    recent = len(track.output) - (track.verified_at or 0) <= RECENT_TOKENS
    if recent and track.verified_at is not None:
        return None
    if planner.batch_too_large:
        return "batch_too_large"
    offer = offers.get(track.tail) if track.tail else None
    if offer is None:
        if any(map(track.is_barred, offers)):
            return "rejected"
        if offers:
            return "no_seat"
        return "no_match" if track.lookup and not planner.tails_configured else "no_drafter"
    if not planner.plan.length:
        return "not_worth_it"
    if offer.busy:
        return "tail_busy"
    if track.empty_reply:
        return "no_guess"
    if not track.warm:
        return "prefilling"
    return None if recent else "late"
