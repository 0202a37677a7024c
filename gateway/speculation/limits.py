"""How many of a draft's tokens the target verifies: all that are worth their rows' price."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from operator import mul, sub

import numpy as np

from spectre.gateway.speculation import gains, policy
from spectre.gateway.speculation.calibration import ONE
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import SequenceState


def proposal_limits(
    sequences: Sequence[SequenceState], planner: Planner
) -> Iterable[tuple[int, ...]]:
    """For a step that starts at each token of a proposal. Empty where all have the same limit."""
    if (prices := planner.prices) is None:
        return repeat((), len(sequences))
    rows = [sequence.proposal.kinds for sequence in sequences]
    least = int(not planner.adaptive)  # the paper's modes always verify
    if planner.local.length:
        windows = np.arange(max(1, *map(len, rows)))[:, None] + np.arange(len(prices))
        added = gains.of_drafts(planner.local, sequences, windows)
        best = policy.profits(added, prices).argmax(axis=-1).clip(min=least).tolist()
        return [tuple(each[: len(row)]) for each, row in zip(best, rows, strict=True)]
    listed = prices.tolist()
    return [
        tuple([max(least, _best_length(probs[at:], listed)) for at in range(len(probs))])
        for probs in map(SequenceState.accept_probs, sequences, rows)
    ]


def branch_limit(sequence: SequenceState, kinds: bytes, planner: Planner) -> int:
    """`kinds`: of the tokens after its first."""
    if planner.prices is None:
        return planner.limit
    return _best_length(sequence.accept_probs(kinds), planner.prices.tolist())


def _best_length(probs: bytes, prices: Sequence[float]) -> int:
    """That with the most `policy.profits`, for one short draft: numpy would take longer."""
    added = accumulate([prob / ONE for prob in probs[: len(prices)]], mul)
    net = [0.0, *map(sub, accumulate(added), prices)]
    return net.index(max(net))
