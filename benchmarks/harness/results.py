"""The benchmarks' common options, their Markdown tables, and their JSON files."""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from spectre.gateway.tools.bench.counters import total
from spectre.gateway.tools.bench.figures import Figures, divide
from spectre.gateway.tools.bench.report import Report
from spectre.gateway.tools.bench.trials import Side
from spectre.gateway.tools.formatting import format_number as number
from spectre.gateway.tools.formatting import format_percent as percent


def add_options(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="Spec-Bench's question.jsonl")
    add("--max-tokens", type=int, default=max_tokens, help=f"default: {max_tokens}")
    add("--json", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for the target in every gateway's config, as in mode=ordinary",
    )


def add_parts(
    parser: argparse.ArgumentParser, known: Sequence[str], default: Sequence[str] | None = None
) -> None:
    def part(name: str) -> str:  # before Python 3.12, `choices` refuses the default of a list
        if name not in known:
            raise argparse.ArgumentTypeError(f"no such part: {name}")
        return name

    text = f"{', '.join(known)} (default: {', '.join(default or ['all'])})"
    parser.add_argument("parts", nargs="*", type=part, default=default or known, help=text)


def _setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key, yaml.safe_load(value)


def save(folder: Path, name: str, result: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_bytes(msgspec.json.encode(result) + b"\n")


def head(title: str | None, columns: Sequence[str]) -> None:
    """Starts a table. Its rows are printed as they are measured."""
    if title:
        print(f"\n## {title}\n")
    row(columns)
    print("|---" * len(columns) + "|", flush=True)


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.0f}"


def spread(values: Sequence[float], digits: int = 0, unit: str = "") -> str:
    """The median, with the lowest and the highest."""
    if not values:
        return "-"
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{figure:,.{digits}f}{unit}" for figure in figures))


def speed_up(figures: Figures, *, interval: bool = False) -> str:
    """With the worst and the best prompt, or with the 95% interval."""
    ratio = figures.against_baseline and figures.against_baseline.decode_rate
    if not ratio:
        return "-"
    text = f"{ratio.value:.2f}x"
    if ratio.interval:
        text += " ({:.2f} to {:.2f})".format(
            *ratio.interval if interval else (ratio.min, ratio.max)
        )
    # Drafts cannot explain that: the baseline is handicapped, or the run is too noisy.
    if figures.tokens_per_step and ratio.value > figures.tokens_per_step + 0.01:
        text += " **over its tokens a step**"
    return text


def first_draft_seconds(side: Side) -> float | None:
    return divide(total(side.growth, "first_draft_seconds"), total(side.growth, "first_drafts"))


def equal(figures: Figures) -> str:
    against = figures.against_baseline
    return f"{against.identical}/{against.pairs}" if against else "-"


def show_sides(title: str, result: Report, sides: list[Side], *, cold: bool) -> None:
    """The tables of one run. Only on `cold` caches do throughput and TTFT get a ratio."""
    columns = ["Side", "Tokens/s", "Speed-up (95%)", "Tokens a step", "Accepted", "Step ms"]
    columns += ["Wait ms", "Call ms", "Tail busy", "First draft ms", "First token ms"]
    head(title, [*columns, "Throughput", "Equal"])
    for side, measured in zip(result.sides, sides, strict=True):
        overall, profile = side.overall, side.profile
        first_token = milliseconds(overall.first_token_seconds)
        throughput = number(overall.throughput)
        if cold and (against := overall.against_baseline) and against.pairs:
            first_token += f" ({against.first_token_seconds.value - 1:+.0%})"
            throughput += f" ({against.throughput.value:.2f}x)"
        busy = total(measured.growth, "draft_call_seconds")
        wall = sum(trial.wall_seconds for trial in measured.trials)
        row(
            [
                side.name,
                number(overall.decode_rate),
                speed_up(overall, interval=True),
                number(overall.tokens_per_step),
                percent(profile and profile.accepted_share),
                milliseconds(profile and profile.step_seconds),
                milliseconds(profile and profile.wait_seconds),
                milliseconds(profile and profile.draft_call_seconds),
                percent(divide(busy, wall) if busy else None),
                milliseconds(first_draft_seconds(measured)),
                first_token,
                throughput,
                equal(overall),
            ]
        )
    baseline, *others = result.sides
    columns = [column for side in others for column in (side.name, "Its tokens a step")]
    head(f"{title}, by group (worst to best prompt)", ["Group", "Baseline tokens/s", *columns])
    for group, plain in baseline.groups.items():
        parts = [side.groups[group] for side in others]
        cells = [cell for part in parts for cell in (speed_up(part), number(part.tokens_per_step))]
        row([group, number(plain.decode_rate), *cells])
    for side in result.sides:
        if side.failures:
            print(f"\n**{side.name}: {len(side.failures)} failed**: {side.failures[0]['error']}")
