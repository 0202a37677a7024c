"""The tokens that drafts add to a step: those accepted, less what a local drafter would have."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from spectre.gateway.speculation import policy
from spectre.gateway.speculation.agreement import Agreement, Floats, Odds, run_length, token_gains
from spectre.gateway.speculation.calibration import ONE, as_matrix
from spectre.gateway.speculation.local_drafter import LocalDrafter
from spectre.gateway.speculation.records import TailRecord
from spectre.gateway.speculation.sequence import SequenceState

LEAST_GAIN = 0.04  # of a sequence's tokens a step: less is lost in the estimates' noise


def of_drafts(
    local: LocalDrafter, sequences: Sequence[SequenceState], columns: NDArray[np.int64]
) -> Floats:
    """[sequences, *columns.shape]: for each token of the runs of a proposal that `columns` pick."""
    width = 1 + int(columns.max())
    kinds = [sequence.proposal.kinds for sequence in sequences]
    probs = as_matrix(map(SequenceState.accept_probs, sequences, kinds), width)[:, columns]
    if not local.length:
        return probs.cumprod(axis=-1)
    odds = np.stack([_odds(s, row, width) for s, row in zip(sequences, kinds, strict=True)], axis=1)
    acceptance = np.array([local.acceptance_at(sequence.level) for sequence in sequences])
    acceptance = acceptance.reshape(-1, *[1] * columns.ndim)
    return token_gains(probs, Odds(*odds[:, :, columns]), local.length, acceptance)


def with_more(
    local: LocalDrafter, sequence: SequenceState, acceptance: float, width: int
) -> Floats:
    """[width]: for a sequence's draft, and then for tokens that its tail has yet to draft."""
    kinds = sequence.draft.kinds[:width]
    probs = as_matrix([sequence.accept_probs(kinds)], width, padding=round(ONE * acceptance))[0]
    if not local.length:
        return np.cumprod(probs, dtype=np.float64)
    odds = _odds(sequence, kinds, width)
    odds[:, len(kinds) :] = sequence.agreement.usual[:, None]
    return token_gains(probs, Odds(*odds), local.length, local.acceptance_at(sequence.level))


def _of_tail(
    local: LocalDrafter, agreement: Agreement, level: int, acceptance: float, width: int
) -> Floats:
    """[width]: for the tokens of a tail's usual draft."""
    odds = Odds(*agreement.usual[:, None].repeat(width, axis=1))
    return token_gains(np.full(width, acceptance), odds, local.length, local.acceptance_at(level))


def choose_levels(local: LocalDrafter, record: TailRecord, length: int | None) -> None:
    """Sets where the tail is asked: where drafts of this length add enough, or else everywhere."""
    for calibration in record.calibrations:
        for level, agreement in calibration.agreements.items():
            agreement.helps = True
            if length and agreement.tried:
                added = _of_tail(local, agreement, level, record.usual_acceptance, length).sum()
                plain = run_length(local.acceptance_at(level), local.length)
                agreement.helps = added >= LEAST_GAIN * plain


def floor(
    local: LocalDrafter,
    tokens: float,
    sequences: Iterable[SequenceState],
    acceptance: float,
    longest: int,
) -> policy.Floor:
    """For the sequences that a tail of this acceptance drafts for, on average."""
    groups = Counter((sequence.agreement, sequence.level) for sequence in sequences)
    width, weights = longest + local.length + 1, list(groups.values())
    gains = [_of_tail(local, *group, acceptance, width) for group in groups]
    totals = np.average(gains, axis=0, weights=weights).cumsum()
    both = acceptance * np.average([each.usual[0] for each, _ in groups], weights=weights)
    # A draft outlasts a step of the local drafter's if it has that step's 1, 2, ... tokens right.
    ends = both ** np.arange(local.length + 1) * (acceptance - both)
    ends[-1] = both**local.length * acceptance
    used = np.average(np.arange(1, local.length + 2), weights=ends + 1e-9)
    return policy.Floor(tokens, (0.0, *totals.tolist()), float(ends.sum()), round(float(used)))


def _odds(sequence: SequenceState, kinds: bytes, width: int) -> Floats:
    """[3, width]"""
    return sequence.agreement.table[:, np.frombuffer(kinds[:width].ljust(width, b"\0"), np.uint8)]
