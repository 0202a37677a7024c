"""`spectre plan`: what a fleet would gain, by simulation."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from spectre.gateway.simulation.predict import Fleet, Outcome
from spectre.gateway.simulation.sweeps import NO_GAIN, Sweep, Sweeps
from spectre.gateway.speculation.lending.scheduler import LendingLimits
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.tools import profiles
from spectre.gateway.tools.plan import plot
from spectre.gateway.tools.terminal import ToolError, non_negative, printable, run_tool

MOST_STREAMS = 1 << 15  # in a whole fleet: a simulation's time and memory grow with them
COLUMNS = (
    *("Streams", "Speed-up", "Worst target", "Tokens a step"),
    *("Tails lent", "Tails' slowdown", "Tails needed", "Gain ends at"),
)
STATED = {"step_ms": "--step-ms", "call_ms": "--call-ms", "acceptance": "--acceptance"}
LOCAL = ("local_length", "local_acceptance")


@dataclass(frozen=True)
class Row:
    streams: int
    outcome: Outcome
    tails: Sweep
    delay: Sweep


def main(argv: list[str]) -> int:
    return run_tool("plan", _plan, _parser().parse_args(argv))


def _plan(args: argparse.Namespace) -> int:
    profile = _profile(args)
    if args.targets * max(args.streams) > MOST_STREAMS:
        raise ToolError(f"a fleet may have {MOST_STREAMS} streams: scale targets and tails down")
    if args.plot:
        plot.check(args.plot)
    fleet = Fleet(
        targets=args.targets,
        tails=args.targets if args.tails is None else args.tails,
        native_load=args.native_load,
        delay_ms=args.delay_ms,
        limits=LendingLimits(args.max_slowdown),
    )
    _show(_heading(profile, fleet), "", "  ".join(COLUMNS))
    rows = []
    for streams in tqdm(args.streams, unit="load", leave=False, disable=None):
        sweeps = Sweeps(profile, replace(fleet, streams=streams))
        rows.append(Row(streams, sweeps.outcome, sweeps.tails_needed(), sweeps.delay_limit()))
        _show("  ".join(map(str.rjust, _cells(rows[-1]), map(len, COLUMNS))))
    _show("", *_notes(profile, rows))
    if args.plot:
        over = "its own drafter" if profile.local_length else "plain decoding"
        plot.draw(args.plot, {r.streams: (r.outcome, r.tails, r.delay) for r in rows}, over)
    return 0


def _profile(args: argparse.Namespace) -> Profile:
    fields = profiles.read(args.profile) if args.profile else {}
    stated = {key: getattr(args, key) for key in (*STATED, *LOCAL, "widths", "seats")}
    stated = {key: value for key, value in stated.items() if value is not None}
    if missing := [flag for key, flag in STATED.items() if key not in fields | stated]:
        raise ToolError(
            f"give a profile from `spectre bench` or shadow mode, or {', '.join(missing)}"
        )
    profile = profiles.parse(fields | stated)
    local = {key for key in LOCAL if key in stated or fields.get("local_length")}
    if len(local) == 1:
        raise ToolError("--local-length and --local-acceptance go together")
    return profile


def _show(*lines: str) -> None:
    """At once, and above the progress bar: a row of a large fleet takes a while."""
    tqdm.write("\n".join(map(printable, lines)))
    sys.stdout.flush()


def _heading(profile: Profile, fleet: Fleet) -> str:
    return (
        f"Simulated: {fleet.targets} x {profile.target}, {fleet.tails} x {profile.tail};"
        f" acceptance {profile.acceptance:.0%}, native load {fleet.native_load:.0%},"
        f" {fleet.delay_ms:g} ms of delay"
    )


def _notes(profile: Profile, rows: list[Row]) -> Iterator[str]:
    yield (
        "Streams and tails are for each target. The gain ends at a delay added to each round trip."
    )
    if profile.local_length:
        yield (
            f"The speed-up is over the target's own drafter, which drafts {profile.local_length}"
            f" tokens and gives {rows[0].outcome.baseline_tokens_per_step:.2f} a step by itself."
        )
    else:
        yield "The speed-up is over plain decoding."
    yield from (f"Assumed: {assumption}" for assumption in profile.assumptions)
    measured = max(profile.step_ms)
    if beyond := [str(row.streams) for row in rows if row.outcome.rows > 1.5 * measured]:
        yield f"Doubtful at {', '.join(beyond)} streams: no known step is over {measured} rows."


def _cells(row: Row) -> list[str]:
    outcome, delays = row.outcome, row.delay.points
    far = f"over {delays[-1][0]:.0f} ms" if delays[0][1] >= NO_GAIN else "-"
    return [
        str(row.streams),
        f"{outcome.speed_up:.2f}x",
        f"{outcome.worst_speed_up:.2f}x",
        f"{outcome.tokens_per_step:.2f}",
        f"{outcome.lent:.0%}",
        "-" if outcome.slowdown is None else f"{outcome.slowdown:.1%}",
        "-" if row.tails.found is None else f"{row.tails.found:g}",
        far if row.delay.found is None else f"{row.delay.found:.{int(row.delay.found < 2)}f} ms",
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spectre plan",
        description="Predict a fleet's speed-up by running the gateway's own decisions in virtual"
        " time.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("profile", nargs="?", type=Path, help="from `spectre bench --profile` or shadow mode")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as .svg, .png or .pdf")
    add = parser.add_argument_group("the fleet and its load").add_argument
    add("--targets", type=_count, default=1, metavar="N", help="default: 1")
    add("--tails", type=_count, metavar="N", help="default: as many as targets")
    text = "on each target (default: 1,4,16)"
    add("--streams", type=_counts, default=(1, 4, 16), metavar="N,...", help=text)
    text = "of the time in which a tail has a user of its own (default: 0)"
    add("--native-load", type=_percent, default=0.0, metavar="PERCENT", help=text)
    add("--max-slowdown", type=_percent, default=0.1, metavar="PERCENT", help="default: 10")
    add("--delay-ms", type=non_negative, default=0.0, metavar="MS", help="added to each round trip")
    add = parser.add_argument_group("in place of a profile, or of its values").add_argument
    text = "a target's step by its rows, as in 1=22,256=30"
    add("--step-ms", type=_steps, metavar="ROWS=MS,...", help=text)
    text = "a draft call by its sequences: overhead and each token, as in 1=2+3,64=3+4"
    add("--call-ms", type=_calls, metavar="N=MS+MS,...", help=text)
    add("--acceptance", type=_percent, metavar="PERCENT", help="of a tail's first choice")
    add("--widths", type=_counts, metavar="N,...", help="that a step can have (default: 1 to 8)")
    add("--seats", type=_count, metavar="N", help="sequences on one tail (default: any number)")
    text = "tokens that the target's own drafter drafts; --step-ms then includes its time"
    add("--local-length", type=_count, metavar="N", help=text)
    text = "of each of those, if all before it were right"
    add("--local-acceptance", type=_percent, metavar="PERCENT", help=text)
    return parser


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 8 and 1 <= int(text) <= 1 << 20):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(sorted({_count(word.strip()) for word in text.split(",")}))


def _percent(text: str) -> float:
    number = non_negative(text.removesuffix("%"))
    if number > 100 or (0 < number < 1 and not text.endswith("%")):
        raise argparse.ArgumentTypeError(f"expected a percentage, like 25 or 0.5%, got {text!r}")
    return number / 100


def _points(text: str) -> dict[str, str]:
    pairs = (word.strip().partition("=") for word in text.split(","))
    return {
        str(_count(size if sign else "1")): value if sign else size for size, sign, value in pairs
    }


def _steps(text: str) -> dict[str, float]:
    return {rows: non_negative(value) for rows, value in _points(text).items()}


def _calls(text: str) -> dict[str, Any]:
    parts = {size: value.rpartition("+") for size, value in _points(text).items()}
    return {
        size: {"overhead_ms": non_negative(overhead or "0"), "token_ms": non_negative(token)}
        for size, (overhead, _, token) in parts.items()
    }
