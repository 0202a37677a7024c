"""The headline figures: each kind of tail against stock SGLang on the target's own cores.

    python -m benchmarks.speedup --prompts question.jsonl [SUITE ...] [--tails TAIL ...]

All tails are sides of one run. docs/benchmarks.md has the method and the results.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import results, rig
from benchmarks.results import milliseconds, number, percent
from benchmarks.sides import TAILS, Gateway, Servers
from spectre.gateway.tools import prompts, stream
from spectre.gateway.tools.prompts import Prompt
from spectre.gateway.tools.report import Report, report
from spectre.gateway.tools.terminal import ToolError, note
from spectre.gateway.tools.trials import Run, Side, Workload

MODES = ("auto", "ordinary", "parallel")
TEXT_TAILS = {"text": "llama.cpp", "text-sglang": "sglang"}  # these, with `engine: openai`
SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"type": "string"},
        "key_points": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["answer", "key_points"],
    "additionalProperties": False,
}
JSON = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
SHORT = 1000  # characters


@dataclass(frozen=True)
class Suite:
    changes: dict[str, Any]  # to a greedy request
    pick: Callable[[list[Prompt]], list[Prompt]]
    streams: int = 1
    cold: bool = False


def short(chosen: list[Prompt]) -> list[Prompt]:
    return [p for p in chosen if sum(len(str(m["content"])) for m in p.messages) <= SHORT]


def half(chosen: list[Prompt]) -> list[Prompt]:
    return chosen[: len(chosen) // 2]


SUITES = {
    "greedy": Suite({}, list),
    "first-token": Suite({"max_tokens": 2}, short, cold=True),
    "sampled": Suite({"temperature": 0.7}, half),
    "json": Suite({"response_format": JSON}, half),
    "streams": Suite({}, lambda chosen: chosen[:8], streams=4),
}


class PrimedRun(Run):
    """A side's tail reads the prompts just before they are timed."""

    def __init__(self, held: rig.Rig, work: Workload, gateways: dict[str, Gateway]) -> None:
        super().__init__(held.session, work)
        self._gateways = gateways

    async def time(self, side: Side, wave: list[Prompt], *rest: Any) -> None:
        if side.name in self._gateways:
            await self._gateways[side.name].prime(wave)
        done = len(side.trials)
        await super().time(side, wave, *rest)
        for trial in side.trials[done:]:
            if (answer := trial.answer).decode_tokens:
                rate = answer.decode_tokens / answer.decode_seconds
                note(f"  {trial.prompt.group}, {side.name}: {rate:.2f} tokens/s")


async def start(args: argparse.Namespace, servers: Servers) -> dict[str, Gateway]:
    """A gateway for each side. Sides share an SGLang tail, for memory's sake, and no other."""
    kinds = {name: TAILS[TEXT_TAILS.get(name, name)] for name in args.tails}
    large = list({kind: None for kind in kinds.values() if kind.engine == "sglang"})
    shared = dict(zip(large, await servers.tails(*large), strict=True))
    gateways = {}
    for name, kind in kinds.items():
        for mode in args.modes:
            tail = shared.get(kind) or (await servers.tails(kind))[0]
            side = name if mode == "auto" else f"{name}, {mode}"
            drafter = {"engine": "openai"} if name in TEXT_TAILS else {}
            try:
                gateways[side] = await servers.gateway(tail, {"mode": mode}, drafter)
            except (ToolError, stream.AnswerError) as error:
                print(f"**{side} is left out**: {error}", flush=True)
    if not gateways:
        raise ToolError("no side is drafting")
    return gateways


def show(name: str, result: Report, sides: list[Side]) -> None:
    columns = ["Side", "Tokens/s", "Speed-up (95%)", "Tokens a step", "Accepted", "Step ms"]
    columns += ["Wait ms", "Call ms", "First draft ms", "First token ms", "Throughput", "Equal"]
    results.head(name, columns)
    for side, measured in zip(result.sides, sides, strict=True):
        overall, profile = side.overall, side.profile
        results.row(
            [
                side.name,
                number(overall.decode_rate),
                results.speed_up(overall, interval=True),
                number(overall.tokens_per_step),
                percent(profile and profile.accepted_share),
                milliseconds(profile and profile.step_seconds),
                milliseconds(profile and profile.wait_seconds),
                milliseconds(profile and profile.draft_call_seconds),
                milliseconds(results.first_draft_seconds(measured)),
                milliseconds(overall.first_token_seconds),
                number(overall.throughput),
                results.equal(overall),
            ]
        )
    baseline, *others = result.sides
    columns = [column for side in others for column in (side.name, "Its tokens a step")]
    results.head(f"{name}, by group (worst to best prompt)", ["Group", "Stock tokens/s", *columns])
    for group, plain in baseline.groups.items():
        parts = [side.groups[group] for side in others]
        cells = [c for p in parts for c in (results.speed_up(p), number(p.tokens_per_step))]
        results.row([group, number(plain.decode_rate), *cells])
    for side in result.sides:
        if side.failures:
            print(f"\n**{side.name}: {len(side.failures)} failed**: {side.failures[0]['error']}")


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    chosen = prompts.choose(prompts.load(args.prompts), args.per_group)
    suites = args.suites or list(SUITES)
    with Servers(held, max(2, *(SUITES[name].streams for name in suites))) as servers:
        gateways = await start(args, servers)
        for name in suites:
            suite = SUITES[name]
            picked = suite.pick(chosen)
            if not suite.cold:
                await held.prefill(picked)
            sides = [Side("stock", held.stock), *(g.side(side) for side, g in gateways.items())]
            body = rig.BODY | {"max_tokens": args.max_tokens} | suite.changes
            work = Workload(picked, body, suite.streams, salt=None if suite.cold else rig.SALT)
            interrupted = True
            try:
                await PrimedRun(held, work, {} if suite.cold else gateways).measure(sides)
                interrupted = False
            finally:
                result = report(work, sides, interrupted=interrupted)
                results.save(args.json, "-".join([name, *args.tails]), result)
                show(f"{name} (interrupted)" if interrupted else name, result, sides)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--tails", nargs="+", choices=[*TAILS, *TEXT_TAILS], default=["llama.cpp"])
    add("--modes", nargs="+", choices=MODES, default=["auto"], help="a side for each, and tail")
    add("--per-group", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    rig.run(args, measure)


if __name__ == "__main__":
    main()
