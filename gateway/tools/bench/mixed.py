"""The figures of a mixed load: the target's and the native user's, for each load."""

from dataclasses import dataclass

from spectre.gateway.tools.bench.figures import (
    Figures,
    decode_rate,
    decoded,
    divide,
    figures,
    interval,
    percentile,
)
from spectre.gateway.tools.bench.native_load import LoadWindow
from spectre.gateway.tools.bench.trials import Side


@dataclass(frozen=True)
class NativeFigures:
    answers: int
    failures: int
    busy_share: float | None  # of the time, with a request open
    decode_rate: float | None
    decode_rate_kept: float | None  # over the baseline's
    first_token_p50_seconds: float | None
    first_token_p99_seconds: float | None
    decode_rate_kept_interval: tuple[float, float] | None = None  # 95%, over the windows


@dataclass(frozen=True)
class LoadFigures:
    load: float
    target: Figures
    native: NativeFigures


def load_figures(side: Side, baseline: Side | None) -> list[LoadFigures]:
    found = []
    for load in dict.fromkeys(window.load for window in side.windows):
        trials = [trial for trial in side.trials if trial.native_load == load]
        target = figures(trials, baseline.trials if baseline else None)
        undisturbed = _windows(baseline, load) if baseline else []
        found.append(LoadFigures(load, target, _native(_windows(side, load), undisturbed)))
    return found


def _windows(side: Side, load: float) -> list[LoadWindow]:
    return [window for window in side.windows if window.load == load]


def _native(windows: list[LoadWindow], undisturbed: list[LoadWindow]) -> NativeFigures:
    answers = [answer for window in windows for answer in window.answers]
    firsts = sorted(answer.first_token_seconds for answer in answers)
    # Where one side has fewer windows, the other's further ones do not compare: speeds drift.
    pairs = list(zip(windows, undisturbed, strict=False))
    paired = [answer for ours, _ in pairs for answer in ours.answers]
    plain = [answer for _, theirs in pairs for answer in theirs.answers]
    rows = [(*decoded(ours.answers), *decoded(theirs.answers)) for ours, theirs in pairs]
    return NativeFigures(
        answers=len(answers),
        failures=sum(len(window.errors) for window in windows),
        busy_share=divide(sum(a.seconds for a in answers), sum(s.seconds for s in windows)),
        decode_rate=decode_rate(answers),
        decode_rate_kept=divide(decode_rate(paired) or 0, decode_rate(plain) or 0),
        decode_rate_kept_interval=interval(rows),
        first_token_p50_seconds=percentile(firsts, 0.5) if firsts else None,
        first_token_p99_seconds=percentile(firsts, 0.99) if firsts else None,
    )
