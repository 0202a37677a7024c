"""A planner's estimates for its target and one tail, as a profile."""

from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.profile import CallTime, Profile


def measured_profile(planner: Planner, tail: str) -> Profile | None:
    """None until enough has been measured."""
    record, local = planner.tails.get(tail), planner.local
    if not (record and record.tried and planner.step_time and (lines := record.time.lines())):
        return None
    return Profile(
        step_ms={rows: _millis(seconds) for rows, seconds in planner.step_time.curve().items()},
        widths=tuple(sorted({1, *planner.widths.offered})),
        call_ms={size: CallTime(*map(_millis, line)) for size, line in lines.items()},
        acceptance=round(record.usual_acceptance, 3),
        copied=round(planner.proposer.copied.rate(0.0, 1), 3),
        confidences=record.has_confidences,
        round_trip_ms=_millis(planner.round_trip),
        local_length=local.length,
        local_acceptance=round(local.usual.rate(local.acceptance, 1), 3),
        local_agreement=record.local_agreement and round(record.local_agreement, 3),
        branch_token_ms=_millis(record.time.branch_token) if record.drafts_branches else None,
    )


def _millis(seconds: float) -> float:
    return max(0.001, round(1000 * seconds, 3))
