"""How likely each end of the running step is, and which rollbacks get a branch.

It uses no numpy, whose fixed costs would take more of a lone sequence's step than the work does.
"""

from collections.abc import Sequence

from spectre.engine_patches.protocol import MAX_BRANCHES
from spectre.gateway.speculation.calibration import ONE
from spectre.gateway.speculation.sequence import SequenceState

LEAST_PROB = 0.01  # of a rollback that gets a branch: below it, the gain is under half a percent


def probabilities(sequence: SequenceState) -> tuple[list[float], float]:
    """Of a rollback to the alternative at each place, and of the whole draft's acceptance."""
    draft, rollbacks, reached = sequence.draft, [], 1.0
    firsts, others = map(sequence.accept_probs, (draft.kinds, draft.alternative_kinds))
    for first, other in zip(firsts, others, strict=True):
        rollbacks.append(reached * other / ONE)
        reached *= first / ONE
    # An alternative past the step's own token is not decided by this step.
    return rollbacks[: len(sequence.verifying) + 1], reached


def likeliest_rollbacks(
    sequences: Sequence[SequenceState], count: int, p_second: float
) -> list[list[int]]:
    """For each sequence, the places of its share of all `count`, the likeliest first.

    The place after a draft is that of the step's own token, which is yet to be drafted. `p_second`
    is the probability that the tail's second choice for it will be right.
    """
    ranked = []
    for row, sequence in enumerate(sequences):
        probs, p_accept = probabilities(sequence)
        if len(probs) <= len(sequence.verifying):
            probs.append(p_accept * p_second)
        ranked += [(-p, at, row) for at, p in enumerate(probs[:MAX_BRANCHES]) if p >= LEAST_PROB]
    places: list[list[int]] = [[] for _ in sequences]
    for _, at, row in sorted(ranked)[:count]:
        places[row].append(at)
    return places
