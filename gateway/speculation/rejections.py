"""What follows when a draft call fails.

One sequence can get a whole call rejected. So the call is made again in halves, until that
sequence is alone in one. It then stays off that tail for a while, and the others lose nothing.
"""

from collections.abc import Sequence

from spectre.gateway.speculation.messages import Call
from spectre.gateway.speculation.sequence import SequenceState

# Tokens of its answer, doubling with each rejection. The cause may be the tail's, and pass.
FIRST_BACKOFF, LAST_BACKOFF = 8, 32


def failed(call: Call, sequences: Sequence[SequenceState], rejected: bool) -> list[SequenceState]:
    """`sequences`: those of the call that are still open. Returns those that leave the tail."""
    alone = len(call.requests) == 1
    for at, sequence in enumerate(sequences):
        if alone or not rejected:
            sequence.no_draft_at = len(sequence.output)
        if rejected:
            half = int(2 * at >= len(sequences))
            sequence.group = 2 * call.call + half  # no other call's halves have these numbers
        if rejected and alone:
            sequence.backoff = min(max(2 * sequence.backoff, FIRST_BACKOFF), LAST_BACKOFF)
            sequence.rejected_until[call.tail] = len(sequence.output) + sequence.backoff
    return list(sequences) if rejected and alone else []
