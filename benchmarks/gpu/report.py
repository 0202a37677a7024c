"""The results in a folder, and the Markdown report that they make."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

REHEARSAL = (
    "**A rehearsal on a CPU, with a tiny model. It shows that the code runs."
    " Its figures say nothing about a GPU.**"
)


class Result(msgspec.Struct, frozen=True):
    command: str
    date: str
    seconds: float
    on_gpu: bool
    hardware: str
    versions: str
    markdown: str
    failure: str | None
    log_ends: dict[str, str]  # after a failure, by file
    skipped: str | None = None  # why it did not run

    @property
    def outcome(self) -> str:
        return f"skipped: {self.skipped}" if self.skipped else self.failure or "passed"


def save(folder: Path, part: str, result: Result) -> None:
    (folder / f"{part}.json").write_bytes(msgspec.json.encode(result))


def write(folder: Path, parts: Iterable[str]) -> Path:
    """From all results in the folder, those of earlier runs too."""
    lines, sections = ["| Part | Result | Seconds |", "|---|---|---|"], []
    found = []
    for part in parts:
        path = folder / f"{part}.json"
        if not path.exists():
            lines.append(f"| {part} | not run | |")
            continue
        result = msgspec.json.decode(path.read_bytes(), type=Result)
        if result.skipped:
            lines.append(f"| {part} | {result.outcome} | |")
            continue
        state = f"**failed**: {result.failure}" if result.failure else "passed"
        place = "" if result.on_gpu else " (CPU rehearsal)"
        lines.append(f"| {part} | {state}{place} | {result.seconds:.0f} |")
        sections.append(_section(part, result))
        found.append(result)
    warning = [] if all(result.on_gpu for result in found) else [REHEARSAL]
    report = folder / "report.md"
    blocks = ["# SPECTRE's GPU report", *warning, "\n".join(lines), *sections]
    report.write_text("\n\n".join(blocks) + "\n")
    return report


def fenced(text: str) -> str:
    return f"````text\n{text.strip()}\n````"


def _section(part: str, result: Result) -> str:
    facts = [
        f"- Run: `{result.command}`, {result.date}",
        f"- Hardware: {result.hardware}",
        f"- Versions: {result.versions}",
    ]
    blocks = [f"## {part}", "\n".join(facts), result.markdown.strip()]
    if result.failure:
        blocks.append(f"**Failed: {result.failure}.**")
    blocks += [f"The end of {name}:\n\n{fenced(end)}" for name, end in result.log_ends.items()]
    return "\n\n".join(filter(None, blocks))
