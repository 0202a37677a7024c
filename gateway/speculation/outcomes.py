"""How likely each end of the running step is, and which rollbacks get a branch."""

from collections.abc import Sequence

import numpy as np

from spectre.engine_patches.protocol import MAX_BRANCHES
from spectre.gateway.speculation.agreement import Floats
from spectre.gateway.speculation.calibration import ONE, as_matrix
from spectre.gateway.speculation.sequence import SequenceState

LEAST_PROB = 0.01  # of a rollback that gets a branch: below it, the gain is under half a percent


def probabilities(sequences: Sequence[SequenceState]) -> Floats:
    """Column i is a rollback to the alternative at i. The last is the whole draft's acceptance."""
    width = 1 + max([len(s.draft.tokens) for s in sequences])
    firsts = as_matrix([s.accept_probs(s.draft.kinds) for s in sequences], width, padding=ONE)
    # An alternative past the step's own token is not decided by this step.
    kinds = [s.draft.alternative_kinds[: len(s.verifying) + 1] for s in sequences]
    probs = as_matrix(map(SequenceState.accept_probs, sequences, kinds), width)
    probs[:, -1] = 1
    probs[:, 1:] *= firsts[:, :-1].cumprod(axis=1)
    return probs


def likeliest_rollbacks(
    sequences: Sequence[SequenceState], count: int, p_second: float
) -> list[list[int]]:
    """For each sequence, the places of its share of all `count`, the likeliest first.

    The place after a draft is that of the step's own token, which is yet to be drafted. `p_second`
    is the probability that the tail's second choice for it will be right.
    """
    probs, ends = probabilities(sequences), [len(s.draft.tokens) for s in sequences]
    decided = [end <= len(s.verifying) for s, end in zip(sequences, ends, strict=True)]
    own_tokens = probs[:, -1] * p_second * decided
    probs[:, -1] = 0
    probs[np.arange(len(ends)), ends] = own_tokens
    flat = probs[:, :MAX_BRANCHES].ravel()
    best = np.argsort(-flat, kind="stable")[:count]
    rows, columns = np.divmod(best[flat[best] >= LEAST_PROB], min(probs.shape[1], MAX_BRANCHES))
    places: list[list[int]] = [[] for _ in sequences]
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        places[row].append(column)
    return places
