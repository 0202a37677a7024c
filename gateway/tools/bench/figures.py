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
Measure = Callable[[Trial], Fraction]


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None  # 95%, by a bootstrap over prompts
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
    return divide(sum(a.decode_tokens for a in answers), sum(a.decode_seconds for a in answers))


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
    # Repeats of one prompt are not independent, so they are resampled together.
    by_prompt: dict[str, tuple[list[Trial], list[Trial]]] = defaultdict(lambda: ([], []))
    for ours, theirs in pairs:
        by_prompt[ours.prompt.place][0].append(ours)
        by_prompt[ours.prompt.place][1].append(theirs)
    rows = [(*_sums(a, measure), *_sums(b, measure)) for a, b in by_prompt.values()]
    singles = [ratio for row in rows if (ratio := _pooled([row])) is not None]
    if not singles or (value := _pooled(rows)) is None:
        return None
    interval = None
    if len(singles) > 1:
        choices = random.Random(0).choices
        samples = (_pooled(choices(rows, k=len(rows))) for _ in range(RESAMPLES))
        ratios = sorted(ratio for ratio in samples if ratio is not None)
        interval = percentile(ratios, 0.025), percentile(ratios, 0.975)
    return Ratio(value, interval, min(singles), max(singles))


def _pooled(rows: list[tuple[float, float, float, float]]) -> float | None:
    ours, per_ours, theirs, per_theirs = map(sum, zip(*rows, strict=True))
    return divide(ours * per_theirs, theirs * per_ours)


def _sums(trials: list[Trial], measure: Measure) -> Fraction:
    fractions = [measure(trial) for trial in trials]
    return sum(top for top, _ in fractions), sum(bottom for _, bottom in fractions)


def divide(top: float, bottom: float) -> float | None:
    return top / bottom if top and bottom else None


def percentile(ordered: list[float], share: float) -> float:
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]
