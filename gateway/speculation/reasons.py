"""Why a sequence has no drafts. docs/monitoring.md explains each reason."""

from collections.abc import Mapping
from typing import Literal

from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import Phase, SequenceState

Reason = Literal[
    "not_announced",
    "sequence_limit",
    "memory_limit",
    "prompt_too_long",
    "batch_too_large",
    "local_is_better",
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
    sequence: SequenceState, capacities: Mapping[str, TailCapacity], planner: Planner
) -> Reason | None:
    """None if it has drafts, or if nothing keeps its first one from coming."""
    recent = len(sequence.output) - (sequence.verified_at or 0) <= RECENT_TOKENS
    if recent and sequence.verified_at is not None:
        return None
    if planner.batch_too_large:
        return "batch_too_large"
    if sequence.skipped:
        return "local_is_better"
    capacity = capacities.get(sequence.tail) if sequence.tail else None
    if capacity is None:
        if any(map(sequence.is_rejected_by, capacities)):
            return "rejected"
        if capacities:
            return "no_seat"
        return "no_match" if sequence.lookup and not planner.tails_configured else "no_drafter"
    if not planner.plan.length:
        return "not_worth_it"
    if capacity.busy:
        return "tail_busy"
    if sequence.empty_result:
        return "no_guess"
    if sequence.phase is not Phase.DRAFTING:
        return "prefilling"
    return None if recent else "late"
