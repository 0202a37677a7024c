"""The benchmarks' common options, their Markdown tables, and their JSON files."""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from spectre.gateway.tools.bench.figures import Figures
from spectre.gateway.tools.bench.report import Report
from spectre.gateway.tools.bench.tables import render

TUNING_PROMPTS = 6  # the first of each group: figures that are published leave them out


def add_options(parser: argparse.ArgumentParser, max_tokens: int, *, prompts: bool = True) -> None:
    add = parser.add_argument
    if prompts:
        add("--prompts", type=Path, metavar="FILE", help="Spec-Bench's question.jsonl")
        add("--skip", type=int, default=TUNING_PROMPTS, help="leaves out so many of each group")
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


def show(title: str, result: Report) -> None:
    """The tables of `spectre bench`, for one run."""
    print(f"\n## {title}\n\n```\n{render(result)}\n```", flush=True)
