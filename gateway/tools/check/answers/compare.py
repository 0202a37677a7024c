"""Tells a wrong answer from one that rounding has turned. Pure functions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from spectre.gateway.tools.check.answers.reply import LOWEST_LOGPROB, Reply, Score

# The least tolerance, in a logprob. bfloat16 spaces logits from 16 to 32 by 0.125.
FLOAT32_TOLERANCE = 0.01
HALF_TOLERANCE = 0.4
MOST_TOLERANCE = 1.0
TOLERANCE_OVER_NOISE = 3  # the noise is measured on far fewer tokens than are compared
CHANCE = 1e-4  # a count that rounding reaches less often than this is a fault


class Outcome(NamedTuple):
    difference: str | None = None
    tokens: int = 0  # that are the same in both
    parted: bool = False


def noise(decoded: Reply, prefilled: Sequence[dict[int, float]]) -> float:
    """The most by which a logprob differs between decode steps and one prefill, with no drafts."""
    pairs = zip(decoded.candidates, prefilled, strict=False)
    return max((_distance(one, other) for one, other in pairs), default=0.0)


def tolerance(measured_noise: float, settings: Iterable[dict[str, Any]]) -> float:
    """`settings`: those of each server that is compared. An unknown dtype counts as 16 bits."""
    exact = all(each.get("dtype") in ("float32", "float") for each in settings)
    least = FLOAT32_TOLERANCE if exact else HALF_TOLERANCE
    return min(max(least, TOLERANCE_OVER_NOISE * measured_noise), MOST_TOLERANCE)


def compare(
    reply: Reply, plain: Reply, twin: Reply, allowed: float, *, ranked: bool = True
) -> Outcome:
    """`plain` is whole and has logprobs. `twin` is its equal, but streamed if `reply` is.

    `ranked`: each token has to be the one that its logprobs rank first.
    Nothing after the token at which two answers part can be compared.
    """
    pairs = enumerate(zip(reply.ids, plain.ids, strict=False))
    parting = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
    same = min(len(reply.ids), len(plain.ids)) if parting is None else parting
    difference = None
    if parting is not None and ranked:
        difference = _no_tie(reply.ids[parting], plain, parting, allowed)
    elif parting is None:
        difference = _seen_differs(reply, plain, twin)
    if not difference and reply.scores is not None:
        differ = _streamed_logprobs_differ if reply.streamed else _logprobs_differ
        difference = differ(reply, plain, same, allowed)
    if not difference and ranked:
        difference = _not_the_best(reply.scores or ())
    return Outcome(difference, same, parting is not None)


def beyond_chance(count: int, trials: int, rate: float) -> bool:
    """Whether `count` or more is too rare for events that each have this rate."""
    fewer = sum(math.comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(count))
    return 1 - fewer < CHANCE


def _no_tie(token: int, plain: Reply, at: int, allowed: float) -> str | None:
    candidates = plain.candidates[at]
    best = max(candidates.values(), default=0.0)
    # One that is not among them may yet be as likely as the last that is.
    gap = best - candidates.get(token, min(candidates.values(), default=-math.inf))
    if gap <= allowed:
        return None
    margin = f"{gap:.2f}" if token in candidates else f"at least {gap:.2f}"
    return (
        f"token {at} is id {token}, not {plain.ids[at]}, which is no near tie:"
        f" its logprob is {margin} lower"
    )


def _seen_differs(reply: Reply, plain: Reply, twin: Reply) -> str | None:
    if len(reply.ids) != len(plain.ids):
        return f"it has {len(reply.ids)} tokens, not {len(plain.ids)}"
    # A parser may lay a stream out otherwise than a whole reply, so either form is right.
    if twin.ids != plain.ids or reply.seen in (plain.seen, twin.seen):
        return None
    fields = zip(reply.seen._fields, reply.seen, twin.seen, strict=True)
    return next(
        f"its {name} is {str(ours)[-200:]!r}, not {str(theirs)[-200:]!r}"
        for name, ours, theirs in fields
        if ours != theirs
    )


def _logprobs_differ(reply: Reply, plain: Reply, same: int, allowed: float) -> str | None:
    """Also at the token where the two part: a bias can pass for a near tie there."""
    pairs = zip(plain.candidates[: same + 1], reply.candidates, strict=False)
    for at, (theirs, ours) in enumerate(pairs):
        if (distance := _distance(theirs, ours)) > allowed:
            return f"the logprobs of token {at} are off by {distance:.2f}"
    for at, (one, other) in enumerate(zip(plain.scores or (), reply.scores or (), strict=False)):
        if at < same and (distance := abs(one.logprob - other.logprob)) > allowed:
            return f"the logprob of token {at} is off by {distance:.2f}"
    return None


def _streamed_logprobs_differ(reply: Reply, plain: Reply, same: int, allowed: float) -> str | None:
    """SGLang's streams leave out the logprob of a token that brings no text by itself."""

    def has_text(score: Score) -> bool:
        return bool(score.token) and "\ufffd" not in score.token and score.token in plain.seen.text

    if plain.seen.matched_stop is not None:
        return None  # the stop's own tokens bring none either
    delivered = filter(has_text, reply.scores or ())
    for at, theirs in enumerate((plain.scores or [])[:same]):
        if not has_text(theirs):
            continue
        ours = next(delivered, None)
        if ours is None or ours.token != theirs.token:
            return f"token {at} has no logprob"
        if (distance := abs(ours.logprob - theirs.logprob)) > allowed:
            return f"the logprob of token {at} is off by {distance:.2f}"
    return None


def _not_the_best(scores: Iterable[Score]) -> str | None:
    """Rounding is no excuse here: a greedy choice and its logprobs come from the same logits."""
    for score in scores:
        if score.top and score.top[0] - score.logprob > FLOAT32_TOLERANCE:
            return f"it chose {score.token!r}, which its own logprobs do not rank first"
    return None


def _distance(plain: dict[int, float], other: dict[int, float]) -> float:
    """The largest change in the logprobs of the best token and the runner-up, or between them."""
    lowest = min(other.values(), default=LOWEST_LOGPROB)  # a token that is not listed is below it
    changes = [
        other.get(token, min(lowest, logprob)) - logprob
        for token, logprob in list(plain.items())[:2]
    ]
    return max(0, *changes) - min(0, *changes) if changes else 0.0
