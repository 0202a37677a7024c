"""What follows when a draft call fails.

One sequence can get a whole call rejected. So the call is made again in halves, until that
sequence is alone in one. It then stays off that tail for a while, and the others lose nothing.
"""

from collections.abc import Sequence

from spectre.gateway.speculation.messages import Call
from spectre.gateway.speculation.sequence import Track

FIRST_PAUSE, LAST_PAUSE = 8, 512  # tokens of its answer, doubling with each rejection


def failed(call: Call, tracks: Sequence[Track], rejected: bool) -> None:
    """`tracks`: those of the call's sequences that are still open."""
    alone = len(call.requests) == 1
    for at, track in enumerate(tracks):
        track.stumped = alone or not rejected
        if rejected:
            track.group = 2 * call.call + (2 * at >= len(tracks))
        if rejected and alone:
            track.pause = min(max(2 * track.pause, FIRST_PAUSE), LAST_PAUSE)
            track.barred[call.tail] = len(track.output) + track.pause
