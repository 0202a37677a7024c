"""A benchmark's result, for a terminal."""

from collections import defaultdict

from spectre.gateway.tools.bench.figures import Figures, Ratio
from spectre.gateway.tools.bench.report import Report, SideReport
from spectre.gateway.tools.formatting import (
    format_milliseconds,
    format_number,
    format_percent,
    format_table,
)
from spectre.gateway.tools.terminal import printable

MAX_ERRORS_SHOWN = 5  # for each side


def render(report: Report) -> str:
    baseline, *others = report.sides
    blocks = [_speeds(report.sides), _ratios(others, baseline.name), _profiles(report.sides)]
    blocks.append(_local_drafter(baseline, others))
    blocks.append(_native_loads(report.sides))
    blocks.append([line for side in report.sides for line in _failures(side)])
    blocks.append([f"warning: {warning}" for warning in report.warnings])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _parts(sides: list[SideReport]) -> list[tuple[str, str, Figures]]:
    groups = list(sides[0].groups) if len(sides[0].groups) > 1 else []
    parts = [(group, side.name, side.groups[group]) for group in groups for side in sides]
    return parts + [("overall", side.name, side.overall) for side in sides]


def _speeds(sides: list[SideReport]) -> list[str]:
    rows = [
        ["", "", "", "decode", "throughput", "first token", "inter-token", "", "tokens"],
        ["group", "side", "answers", "tokens/s", "tokens/s", "ms", "p50 ms", "p99 ms", "a step"],
    ]
    rows += [
        [
            group,
            side,
            str(part.answers),
            format_number(part.decode_rate),
            format_number(part.throughput),
            format_milliseconds(part.first_token_seconds),
            format_milliseconds(part.inter_token_p50_seconds),
            format_milliseconds(part.inter_token_p99_seconds),
            format_number(part.tokens_per_step),
        ]
        for group, side, part in _parts(sides)
        if part.answers
    ]
    return format_table(rows, names=2) if rows[2:] else ["No answer was measured."]


def _ratios(sides: list[SideReport], baseline: str) -> list[str]:
    ratios = "decode", "95%", "min-max", "throughput", "95%", "first token"
    rows = [["group", "side", *ratios, "identical"]]
    for group, side, part in _parts(sides):
        if (against := part.against_baseline) and against.pairs:
            decode = against.decode_rate
            rows.append(
                [
                    group,
                    side,
                    _times(decode),
                    _interval(decode),
                    _range((decode.min, decode.max) if decode else None),
                    _times(against.throughput),
                    _interval(against.throughput),
                    _times(against.first_token_seconds),
                    f"{against.identical}/{against.pairs}",
                ]
            )
    return [f"Ratios to {baseline}:", *format_table(rows, names=2)] if rows[1:] else []


def _local_drafter(baseline: SideReport, others: list[SideReport]) -> list[str]:
    lines = []
    for side in (baseline, *others):
        if side.profile and side.has_local_drafter:
            lines.append(
                f"{side.name}: the target also runs its own drafter, and kept"
                f" {format_percent(side.profile.local_accepted_share)} of its tokens."
                ' "accepted" counts only those beyond them.'
            )
            if side is not baseline and side.url == baseline.url:
                lines.append(
                    f"{baseline.name} keeps that drafter, so the ratios are the gain over it."
                )
    return lines


def _profiles(sides: list[SideReport]) -> list[str]:
    rows = [["side", "steps", "tokens", "step ms", "wait ms", "draft calls", "call ms", "accepted"]]
    rows += [
        [
            side.name,
            str(profile.steps),
            format_number(profile.tokens_per_step),
            format_milliseconds(profile.step_seconds),
            format_milliseconds(profile.wait_seconds),
            format_number(profile.draft_calls_per_step),
            format_milliseconds(profile.draft_call_seconds),
            format_percent(profile.accepted_share),
        ]
        for side in sides
        if (profile := side.profile)
    ]
    return (
        ["The mean round, by the gateway's counters:", *format_table(rows, names=1)]
        if rows[1:]
        else []
    )


def _native_loads(sides: list[SideReport]) -> list[str]:
    rows = [
        ["", "", "target", "", "native", "", "decode", "", "", "first token", ""],
        [
            "load",
            "side",
            "decode",
            "95%",
            "answers",
            "busy",
            "tokens/s",
            "kept",
            "95%",
            "p50 ms",
            "p99 ms",
        ],
    ]
    parts = [(part, side.name) for side in sides for part in side.native_loads]
    for part, name in sorted(parts, key=lambda pair: pair[0].load):
        against, native = part.target.against_baseline, part.native
        decode = against.decode_rate if against else None
        rows.append(
            [
                format_percent(part.load),
                name,
                _times(decode),
                _interval(decode),
                str(native.answers),
                format_percent(native.busy_share),
                format_number(native.decode_rate),
                format_percent(native.decode_rate_kept),
                _range(native.decode_rate_kept_interval),
                format_milliseconds(native.first_token_p50_seconds),
                format_milliseconds(native.first_token_p99_seconds),
            ]
        )
    return ["With a native user on the tail:", *format_table(rows, names=2)] if parts else []


def _failures(side: SideReport) -> list[str]:
    if not side.failures:
        return []
    places = defaultdict(list)
    for failure in side.failures:
        places[failure["error"]].append(failure["prompt"])
    return [f"{side.name}: {len(side.failures)} failed, and are in no figure:"] + [
        f"  {len(found)}, the first at {found[0]}: {error}"
        for error, found in list(places.items())[:MAX_ERRORS_SHOWN]
    ]


def _times(ratio: Ratio | None) -> str:
    return "-" if ratio is None else f"{ratio.value:.2f}x"


def _interval(ratio: Ratio | None) -> str:
    return _range(ratio.interval if ratio else None)


def _range(ends: tuple[float, float] | None) -> str:
    return "-" if ends is None else f"{ends[0]:.2f}-{ends[1]:.2f}"
