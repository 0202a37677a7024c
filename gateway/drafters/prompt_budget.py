"""How many of a prompt's tokens a drafter is shown."""

import math
from dataclasses import dataclass

from spectre.gateway.config import schema

SHORT = 256  # tokens; only the window cuts a prompt up to this length
MIN_KEPT = 64  # holds the frames and a question
ANSWER_ROOM = 1024  # left free in the window, or a quarter of it: each further cut is a prefill
UNMEASURED = 4096  # kept until throughput is known, or a tenth if that is more, as in the paper
# A coarse ladder, so that a conversation's next turn mostly gets the same budget.
LADDER = tuple(step << shift for shift in range(20) for step in (512, 768))

# What is assumed of an answer that has yet to be written.
ANSWER = 256  # tokens
ACCEPTANCE = 0.75  # of a draft token, after the whole prompt
# The share of that which each halving of the prompt costs, from `benchmarks.compression`.
LOSS, LOSS_WITH_LOOKUP = 0.12, 0.05
DOUBLING = 3000  # the context at which a draft token takes twice as long as with none
MARGIN = 0.02  # the least gain that is worth a cut
HYSTERESIS = 0.05  # and another length than the last, which the tail may have cached


@dataclass(frozen=True, slots=True)
class Throughputs:
    """What has been measured of one target and one tail. None: not yet."""

    tail_prefill: float | None = None  # tokens a second
    target_prefill: float | None = None
    target_step: float | None = None  # seconds
    tail_token: float | None = None  # seconds for a draft token
    cache_tokens: int | None = None  # the most that one sequence should keep in the tail's KV pool
    lookup: bool = True  # whether prompt lookup drafts too, from the whole prompt


def prompt_budget(
    length: int,
    settings: schema.Compression,
    window: int,
    throughputs: Throughputs,
    context: float = 0,
    last: int = 0,
) -> int:
    """Returns how many tokens of a prompt to keep, for the shortest time to the whole answer.

    `context` is the length at which `throughputs.tail_token` was measured, and `last` the budget
    of the last prompt that was cut.
    """
    limit = min(length, window - min(window // 4, ANSWER_ROOM))
    if settings.method == "none" or length <= SHORT:
        return limit
    if throughputs.cache_tokens is not None:
        limit = min(limit, max(throughputs.cache_tokens, SHORT))
    if settings.keep is not None:
        return min(limit, max(int(length * settings.keep), MIN_KEPT))
    if not (throughputs.tail_prefill and throughputs.target_prefill):
        return min(limit, max(UNMEASURED, length // 10))
    # The tail prefills while the target does.
    overlapped = length / throughputs.target_prefill * throughputs.tail_prefill
    if not (throughputs.target_step and throughputs.tail_token):
        return min(limit, max(step for step in LADDER if step <= max(overlapped, UNMEASURED)))
    step = throughputs.target_step
    loss = LOSS_WITH_LOOKUP if throughputs.lookup else LOSS
    prefill_rate = throughputs.tail_prefill
    base_seconds = throughputs.tail_token / (1 + context / DOUBLING)

    def seconds(kept: int) -> float:
        """The answer's duration. The target decodes alone until the tail has prefilled."""
        undrafted = min(max(kept - overlapped, 0) / prefill_rate / step, ANSWER)
        acceptance = ACCEPTANCE * (1 - loss) ** math.log2(length / kept)
        drafted = _token_seconds(step, base_seconds * (1 + kept / DOUBLING), acceptance)
        return undrafted * step + (ANSWER - undrafted) * drafted

    best = min((kept for kept in LADDER if kept < limit), key=seconds, default=limit)
    if (
        last in LADDER
        and last < limit
        and (1 - HYSTERESIS) * seconds(last) < min(seconds(best), seconds(limit))
    ):
        return last
    return best if best < limit and seconds(best) < (1 - MARGIN) * seconds(limit) else limit


def _token_seconds(step: float, draft_token: float, acceptance: float) -> float:
    """The time per output token at the best draft length, if the target waits for each draft."""
    times = [step]
    for k in range(1, 9):
        tokens = (1 - acceptance ** (k + 1)) / (1 - acceptance)
        times.append((step + k * draft_token) / tokens)
    return min(times)
