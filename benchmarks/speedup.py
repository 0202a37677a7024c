"""The headline figures: each kind of tail against stock SGLang on the target's own cores.

    python -m benchmarks.speedup --prompts question.jsonl [SUITE ...] [--tails TAIL ...]

The tails are sides of one run, as far as the memory goes: an SGLang tail takes 3 GiB.
docs/benchmarks.md has the method and the results.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import results, rig
from benchmarks.harness.results import milliseconds, number, percent
from benchmarks.harness.sides import TAIL_BYTES, TAILS, Gateway, Servers
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import Report, report
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.terminal import ToolError, note

MODES = ("auto", "hybrid", "ordinary", "parallel")
# The text tails get `engine: openai`.
KINDS = TAILS | {"text": TAILS["llama.cpp"], "text-sglang": TAILS["sglang"]}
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


def batches(tails: list[str], free: float) -> list[list[str]]:
    """As many tails at a time as the memory holds."""
    found, used = [[]], 0.0
    for name in tails:
        needed = TAIL_BYTES[KINDS[name].engine]
        if KINDS[name].engine == "sglang" and KINDS[name] in (KINDS[other] for other in found[-1]):
            needed = 0
        if found[-1] and used + needed > free:
            found.append([])
            used = 0
        found[-1].append(name)
        used += needed
    return found


async def start(tails: list[str], modes: list[str], servers: Servers) -> dict[str, Gateway]:
    """A gateway for each side. Sides share an SGLang tail, for memory's sake, and no other."""
    large = list({KINDS[name]: None for name in tails if KINDS[name].engine == "sglang"})
    shared = dict(zip(large, await servers.tails(*large), strict=True))
    gateways = {}
    for name in tails:
        for mode in modes:
            side = name if mode == "auto" else f"{name}, {mode}"
            target = {} if mode == "auto" else {"mode": mode}
            drafter = {"engine": "openai"} if name.startswith("text") else {}
            try:
                tail = shared.get(KINDS[name]) or (await servers.tails(KINDS[name]))[0]
                gateways[side] = await servers.gateway(tail, target, drafter)
            except (ToolError, stream.AnswerError) as error:
                print(f"**{side} is left out**: {error}", flush=True)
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


async def run_suite(
    name: str, args: argparse.Namespace, held: rig.Rig, gateways: dict[str, Gateway]
) -> None:
    suite = SUITES[name]
    picked = suite.pick(prompts.choose(prompts.load(args.prompts), args.per_group))
    if not suite.cold:
        await held.prefill(picked)
    sides = [Side("stock", held.stock), *(each.side(side) for side, each in gateways.items())]
    body = rig.BODY | {"max_tokens": args.max_tokens} | suite.changes
    work = Workload(picked, body, suite.streams, salt=None if suite.cold else rig.SALT)
    interrupted = True
    try:
        await PrimedRun(held, work, {} if suite.cold else gateways).measure(sides)
        interrupted = False
    finally:
        result = report(work, sides, interrupted=interrupted)
        results.save(args.json, "_".join([name, *gateways]).replace(", ", "-"), result)
        show(f"{name} (interrupted)" if interrupted else name, result, sides)


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    suites = args.suites or list(SUITES)
    runs = batches(args.tails, machine.free_memory())
    if len(runs) > 1:
        note(f"For lack of memory, in {len(runs)} runs: {'; '.join(map(', '.join, runs))}")
    for tails in runs:
        with Servers(held, args.set, max(2, *(SUITES[name].streams for name in suites))) as servers:
            if gateways := await start(tails, args.modes, servers):
                for name in suites:
                    await run_suite(name, args, held, gateways)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--tails", nargs="+", choices=KINDS, default=["llama.cpp"])
    add("--modes", nargs="+", choices=MODES, default=["auto"], help="a side for each, and tail")
    add("--per-group", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    rig.run(args, measure)


if __name__ == "__main__":
    main()
