"""Trials in, figures out. None stands for a figure that the trials cannot give."""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from spectre.gateway.tools.bench.trials import Trial
from spectre.gateway.tools.stream import Answer

RESAMPLES = 2000

Fraction = tuple[float, float]
Row = tuple[float, float, float, float]  # a side's fraction, then the baseline's
Measure = Callable[[Trial], Fraction]


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None  # 95%, by a bootstrap over waves
    min: float  # of single prompts
    max: float


@dataclass(frozen=True)
class Comparison:
    """Over the requests that both this side and the baseline completed."""

    pairs: int
    identical: int
    decode_rate: Ratio | None
    throughput: Ratio | None
    first_token_seconds: Ratio | None


@dataclass(frozen=True)
class Figures:
    answers: int
    tokens: int
    decode_rate: float | None
    throughput: float | None
    first_token_seconds: float | None
    inter_token_p50_seconds: float | None
    inter_token_p99_seconds: float | None
    tokens_per_step: float | None
    against_baseline: Comparison | None


def decode_rate(answers: list[Answer]) -> float | None:
    """All tokens after each answer's first, over all the time after it."""
    return divide(*decoded(answers))


def decoded(answers: list[Answer]) -> Fraction:
    """The tokens and the seconds of the decode rate."""
    return sum(a.decode_tokens for a in answers), sum(a.decode_seconds for a in answers)


def _decode_rate(trial: Trial) -> Fraction:
    return trial.answer.decode_tokens, trial.answer.decode_seconds


def _throughput(trial: Trial) -> Fraction:
    return trial.answer.tokens, trial.wall_seconds


def _first_token(trial: Trial) -> Fraction:
    return trial.answer.first_token_seconds, 1


def figures(trials: list[Trial], baseline: list[Trial] | None) -> Figures:
    steps = [step for trial in trials for step in trial.answer.steps()]
    gaps = sorted(seconds / tokens for tokens, seconds in steps for _ in range(tokens))
    return Figures(
        answers=len(trials),
        tokens=sum(trial.answer.tokens for trial in trials),
        decode_rate=divide(*_sums(trials, _decode_rate)),
        throughput=divide(*_sums(trials, _throughput)),
        first_token_seconds=divide(*_sums(trials, _first_token)),
        inter_token_p50_seconds=percentile(gaps, 0.5) if gaps else None,
        inter_token_p99_seconds=percentile(gaps, 0.99) if gaps else None,
        tokens_per_step=divide(*_sums(trials, lambda trial: trial.answer.step_counts())),
        against_baseline=None if baseline is None else _compare(trials, baseline),
    )


def _compare(trials: list[Trial], baseline: list[Trial]) -> Comparison:
    others = {(trial.prompt.place, trial.repeat): trial for trial in baseline}
    pairs = [(t, other) for t in trials if (other := others.get((t.prompt.place, t.repeat)))]
    return Comparison(
        pairs=len(pairs),
        identical=sum(ours.answer.text == theirs.answer.text for ours, theirs in pairs),
        decode_rate=_ratio(pairs, _decode_rate),
        throughput=_ratio(pairs, _throughput),
        first_token_seconds=_ratio(pairs, _first_token),
    )


def _ratio(pairs: list[tuple[Trial, Trial]], measure: Measure) -> Ratio | None:
    prompts = _rows(pairs, measure, lambda trial: trial.prompt.place)
    singles = [ratio for row in prompts if (ratio := _pooled([row])) is not None]
    if not singles or (value := _pooled(prompts)) is None:
        return None
    # A wave's answers share their steps, and its repeats their prompts, so they count as one.
    waves = _rows(pairs, measure, lambda trial: trial.wave or trial.prompt.place)
    return Ratio(value, interval(waves), min(singles), max(singles))


def _rows(
    pairs: list[tuple[Trial, Trial]], measure: Measure, key: Callable[[Trial], str]
) -> list[Row]:
    """One for all pairs with the same key."""
    groups: dict[str, tuple[list[Trial], list[Trial]]] = defaultdict(lambda: ([], []))
    for ours, theirs in pairs:
        groups[key(ours)][0].append(ours)
        groups[key(ours)][1].append(theirs)
    return [(*_sums(ours, measure), *_sums(theirs, measure)) for ours, theirs in groups.values()]


def interval(rows: list[Row]) -> tuple[float, float] | None:
    """95% of the pooled ratio, by a bootstrap over independent rows."""
    if sum(_pooled([row]) is not None for row in rows) < 2:
        return None
    choices = random.Random(0).choices
    samples = (_pooled(choices(rows, k=len(rows))) for _ in range(RESAMPLES))
    ratios = sorted(ratio for ratio in samples if ratio is not None)
    return percentile(ratios, 0.025), percentile(ratios, 0.975)


def _pooled(rows: list[Row]) -> float | None:
    ours, per_ours, theirs, per_theirs = map(sum, zip(*rows, strict=True))
    return divide(ours * per_theirs, theirs * per_ours)


def _sums(trials: list[Trial], measure: Measure) -> Fraction:
    fractions = [measure(trial) for trial in trials]
    return sum(top for top, _ in fractions), sum(bottom for _, bottom in fractions)


def divide(top: float, bottom: float) -> float | None:
    return top / bottom if top and bottom else None


def percentile(ordered: list[float], share: float) -> float:
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]
