"""How many of a prompt's tokens a drafter is shown."""

import math
from dataclasses import dataclass

from spectre.gateway.config import schema

SHORT = 256  # tokens; only the window cuts a prompt up to this length
LEAST_FORCED = 64  # holds the frames and a question
ANSWER_ROOM = 1024  # left free in the window, or a quarter of it: each further cut is a prefill
UNMEASURED = 4096  # kept until the pace is known, or a tenth if that is more, as in the paper
# A coarse ladder, so that a conversation's next turn mostly gets the same budget.
LADDER = tuple(step << shift for shift in range(20) for step in (512, 768))

# What is assumed of an answer that has yet to be written.
ANSWER = 256  # tokens
ACCEPTANCE = 0.75  # of a draft token, after the whole prompt
LOSS = 0.03  # the share of that which each halving of the prompt costs
DOUBLING = 3000  # the context at which a draft token takes twice as long as with none
MARGIN = 0.02  # the least gain that is worth a cut
LOYALTY = 0.05  # and another length than the last, which the tail may have cached


@dataclass(frozen=True, slots=True)
class Pace:
    """What has been measured of one target and one tail. None: not yet."""

    tail_prefill: float | None = None  # tokens a second
    target_prefill: float | None = None
    target_step: float | None = None  # seconds
    tail_token: float | None = None  # seconds for a draft token
    cache_tokens: int | None = None  # the most that one stream should keep in the tail's KV pool


def allowance(
    length: int,
    settings: schema.Compression,
    window: int,
    pace: Pace,
    context: float = 0,
    last: int = 0,
) -> int:
    """`context` is the length at which `pace.tail_token` was measured, and `last` that of
    the last prompt that was cut."""
    most = min(length, window - min(window // 4, ANSWER_ROOM))
    if settings.method == "none" or length <= SHORT:
        return most
    if pace.cache_tokens is not None:
        most = min(most, max(pace.cache_tokens, SHORT))
    if settings.keep is not None:
        return min(most, max(int(length * settings.keep), LEAST_FORCED))
    if not (pace.tail_prefill and pace.target_prefill):
        return min(most, max(UNMEASURED, length // 10))
    # The tail reads while the target does.
    hidden = length / pace.target_prefill * pace.tail_prefill
    if not (pace.target_step and pace.tail_token):
        return min(most, max(step for step in LADDER if step <= max(hidden, UNMEASURED)))
    step, reading = pace.target_step, pace.tail_prefill
    bare = pace.tail_token / (1 + context / DOUBLING)

    def seconds(kept: int) -> float:
        """For the answer. The target decodes alone until the tail has read."""
        alone = min(max(kept - hidden, 0) / reading / step, ANSWER)
        acceptance = ACCEPTANCE * (1 - LOSS) ** math.log2(length / kept)
        drafted = _token_seconds(step, bare * (1 + kept / DOUBLING), acceptance)
        return alone * step + (ANSWER - alone) * drafted

    best = min((kept for kept in LADDER if kept < most), key=seconds, default=most)
    if (
        last in LADDER
        and last < most
        and (1 - LOYALTY) * seconds(last) < min(seconds(best), seconds(most))
    ):
        return last
    return best if best < most and seconds(best) < (1 - MARGIN) * seconds(most) else most


def _token_seconds(step: float, draft_token: float, acceptance: float) -> float:
    """At the best draft length k, with the target waiting for each draft."""
    times = [step]
    for k in range(1, 9):
        tokens = (1 - acceptance ** (k + 1)) / (1 - acceptance)
        times.append((step + k * draft_token) / tokens)
    return min(times)
