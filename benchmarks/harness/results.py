"""What the benchmarks print and save."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from spectre.gateway.tools.bench.counters import total
from spectre.gateway.tools.bench.figures import Figures, divide
from spectre.gateway.tools.bench.trials import Side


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


def _setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key, yaml.safe_load(value)


def save(folder: Path, name: str, result: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_bytes(msgspec.json.encode(result) + b"\n")


def head(title: str, columns: list[str]) -> None:
    print(f"\n## {title}\n")
    row(columns)
    print("|---" * len(columns) + "|", flush=True)


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.0f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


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
