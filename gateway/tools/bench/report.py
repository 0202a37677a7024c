"""A benchmark's result. These classes are the JSON file's format."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.figures import Figures, figures
from spectre.gateway.tools.bench.mixed import LoadFigures, load_figures
from spectre.gateway.tools.bench.trials import Side, Trial, Workload

FORMAT = 1
SPECULATING = 1.05  # tokens a step; merged events alone can give a little over 1
SPLIT = 1.15  # events a step; other clients in a gateway's counters can give a little over 1


@dataclass(frozen=True)
class SideReport:
    name: str
    url: str
    overall: Figures
    groups: dict[str, Figures]
    profile: counters.Profile | None
    counters: list[dict[str, Any]]
    requests: list[dict[str, Any]]
    failures: list[dict[str, Any]]
    native_loads: list[LoadFigures]

    @property
    def has_local_drafter(self) -> bool:
        """As far as a gateway's counters show, which cover only requests with drafts."""
        return bool(self.profile and self.profile.local_accepted_share is not None)


@dataclass(frozen=True)
class Report:
    format: int
    settings: dict[str, Any]
    interrupted: bool
    warnings: list[str]
    sides: list[SideReport]  # the baseline first


def report(work: Workload, sides: list[Side], *, interrupted: bool) -> Report:
    groups = list(dict.fromkeys(prompt.group for prompt in work.prompts))
    reports = [_side(side, sides[0], groups) for side in sides]
    settings = {
        "prompts": len(work.prompts),
        "concurrency": work.concurrency,
        "repeats": work.repeats,
        "warm": work.warm,
        "body": work.body,
        "native": work.native and work.native.model,
    }
    same_target = None if sides[0].drafts else reports[0]
    warnings = [warning for side in reports for warning in _too_fast(side, same_target)]
    warnings += [
        f"{side.name}: its streams split steps into several events, so only its profile has the"
        " tokens per step. Start vLLM with --per-request-spec-decode-metrics summary"
        for side in sides
        if _hides_steps(side)
    ]
    if not same_target and 0 < (reports[0].overall.tokens_per_step or 0) < SPECULATING:
        warnings += [
            f"{side.name} runs a drafter of its own and {reports[0].name} seems not to, so the"
            " ratios include that drafter's gain"
            for side in reports[1:]
            if side.has_local_drafter
        ]
    for side in sides:
        if errors := [error for window in side.windows for error in window.errors]:
            warnings.append(f"{side.name}: {len(errors)} native requests failed: {errors[0]}")
    if not sides[0].drafts and not sides[0].is_gateway and sides[0].trials:
        warnings.append("the URL has no /spectre/metrics: unless it is a gateway, nothing drafted")
    if last := len(work.prompts) % work.concurrency:
        warnings.append(f"the last wave has {last} of {work.concurrency} streams")
    if interrupted:
        warnings.append("the run was interrupted: these figures cover only a part of it")
    return Report(FORMAT, settings, interrupted, warnings, reports)


def _side(side: Side, baseline: Side, groups: list[str]) -> SideReport:
    others = None if side is baseline else baseline.trials
    hidden = _hides_steps(side)

    def measured(trials: list[Trial]) -> Figures:
        found = figures(trials, others)
        return replace(found, tokens_per_step=None) if hidden else found

    return SideReport(
        name=side.name,
        url=side.server.url,
        overall=measured(side.trials),
        groups={
            group: measured([trial for trial in side.trials if trial.prompt.group == group])
            for group in groups
        },
        profile=counters.profile(side.growth),
        counters=[
            {"name": name, "labels": dict(labels), "delta": delta}
            for (name, labels), delta in sorted(side.growth.items())
        ],
        requests=[_request(trial) for trial in side.trials],
        failures=[
            {"prompt": failure.prompt.place, "repeat": failure.repeat, "error": failure.error}
            for failure in side.failures
        ],
        native_loads=load_figures(side, None if side is baseline else baseline),
    )


def _hides_steps(side: Side) -> bool:
    """With a tool-call or reasoning parser, vLLM sends an event for each token of a step."""
    profile = counters.profile(side.growth)
    if profile is None or any(trial.answer.counted_steps for trial in side.trials):
        return False
    per_event = figures(side.trials, None).tokens_per_step
    return bool(per_event and profile.tokens_per_step > SPLIT * per_event)


def _request(trial: Trial) -> dict[str, Any]:
    answer = trial.answer
    return {
        "prompt": trial.prompt.place,
        "group": trial.prompt.group,
        "repeat": trial.repeat,
        "native_load": trial.native_load,
        "prompt_tokens": answer.prompt_tokens,
        "answer_sha256": hashlib.sha256(answer.text.encode()).hexdigest(),
        "arrivals": [(round(arrival.seconds, 6), arrival.tokens) for arrival in answer.arrivals],
    }


def _too_fast(side: SideReport, drafts_off: SideReport | None) -> list[str]:
    """A step that checks more drafts is never faster, so its added tokens bound a speed-up."""
    parts = [("overall", side.overall), *(side.groups.items() if len(side.groups) > 1 else ())]
    local = drafts_off if side.has_local_drafter else None
    found = []
    for name, part in parts:
        ratio = part.against_baseline and part.against_baseline.decode_rate
        if not ratio or not part.tokens_per_step:
            continue
        # A group has few prompts, so noise alone would often put it over.
        speed_up = ratio.interval[0] if ratio.interval and part is not side.overall else ratio.value
        bound = part.tokens_per_step
        if local:
            alone = local.overall if part is side.overall else local.groups[name]
            bound /= alone.tokens_per_step or 1
        if speed_up > bound + 0.01:
            found.append(f"{name} {ratio.value:.2f}x at {bound:.2f}")
    if not found:
        return []
    limit = "the gain in tokens per step" if local else "the tokens per step"
    return [
        f"{side.name}: the speed-up exceeds {limit} ({', '.join(found)}). Drafts"
        " cannot explain that: the baseline is handicapped, or the run is too noisy"
    ]
