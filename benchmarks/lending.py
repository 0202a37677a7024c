"""What lending a tail costs its own user, and what a faulty tail costs the target.

    python -m benchmarks.lending --prompts question.jsonl [sweep] [bypass] [faults]

sweep: a native user keeps the tail busy through the gateway, under three policies. The baseline
is stock SGLang beside the same user, who is then undisturbed. All four take turns, by prompt.
bypass: our policy, with the user going straight to the tail.
faults: see benchmarks/harness/faults.py.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import lending_plot
from benchmarks.harness import faults, results, rig
from benchmarks.harness.results import milliseconds, number, percent
from benchmarks.harness.sides import TAILS, Gateway, Servers, Tail
from spectre.gateway.tools.bench import command as bench
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.mixed import LoadFigures, load_figures
from spectre.gateway.tools.bench.native_load import NativeUser
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo.servers import PYTHON

PARTS = ("sweep", "bypass", "faults")
UNLIMITED = {"max_slowdown": "100%", "draft_steps": 1_000_000}
POLICIES = {  # the tail's settings, and whether draft calls keep their priority tag
    "ours": ({}, "tagged"),
    "tags": (UNLIMITED, "tagged"),
    "none": (UNLIMITED, "untagged"),
}
LABELS = {"ours": "ours", "tags": "priority tags alone", "none": "no scheduling"}
HEADLINE_LOAD = 0.25  # here the user sends few requests, so ours and the baseline are repeated
COLUMNS = [
    *("Load", "Side", "Target tokens/s", "Speed-up (worst to best prompt)", "Tokens a step"),
    *("Equal", "Native answers", "Busy", "Native tokens/s", "Kept", "First token p50 ms"),
    *("p99 ms", "p99 growth ms", "Draft call, mean ms", "Longest ms"),
]


@dataclass(frozen=True)
class Point:
    side: str
    figures: LoadFigures
    draft_call_seconds: list[float]


@dataclass(frozen=True)
class Policy:
    gateway: Gateway
    call_log: Path  # of benchmarks/harness/observed.py

    def calls(self, since: float) -> list[float]:
        pairs = [map(float, line.split()) for line in self.call_log.read_text().splitlines()]
        return [seconds for began, seconds in pairs if began >= since]


async def start(servers: Servers, tail: Tail, name: str) -> Policy:
    settings, tag = POLICIES[name]
    call_log = servers.logs / f"{name}.calls"
    command = [*PYTHON, str(Path(__file__).parent / "harness/observed.py"), str(call_log), tag]
    return Policy(await servers.gateway(tail, drafter=settings, command=command), call_log)


async def measure_load(
    held: rig.Rig, work: Workload, policies: dict[str, Policy], load: float, *, bypass: bool
) -> list[Point]:
    """The first policy is the one that is repeated."""
    assert work.native
    stock = Side("stock", held.stock)
    sides = [stock, *(policy.gateway.side(LABELS[name]) for name, policy in policies.items())]
    if bypass:
        for side in sides:
            side.native_server = work.native.server
    run, began, turn = Run(held.session, work), time.monotonic(), 0
    for repeat in range(work.repeats if load == HEADLINE_LOAD and not bypass else 1):
        taking = sides[:2] if repeat else sides
        for prompt in work.prompts:
            first, turn = turn % len(taking), turn + 1
            for side in taking[first:] + taking[:first]:
                await run.time(side, [prompt], [rig.SALT], repeat, load)
    calls = [[], *(policy.calls(began) for policy in policies.values())]
    points = []
    for side, seconds in zip(sides, calls, strict=True):
        (figures,) = load_figures(side, None if side is stock else stock)
        points.append(Point(side.name, figures, seconds))
        show(points[-1], points[0], failures=len(side.failures) + figures.native.failures)
    return points


def show(point: Point, baseline: Point, failures: int) -> None:
    target, native, calls = point.figures.target, point.figures.native, point.draft_call_seconds
    p99, plain_p99 = native.first_token_p99_seconds, baseline.figures.native.first_token_p99_seconds
    growth = p99 - plain_p99 if p99 and plain_p99 and point is not baseline else None
    results.row(
        [
            percent(point.figures.load),
            point.side + (f" **({failures} failed)**" if failures else ""),
            number(target.decode_rate),
            results.speed_up(target),
            number(target.tokens_per_step),
            results.equal(target),
            native.answers,
            percent(native.busy_share),
            number(native.decode_rate, 1),
            percent(native.decode_rate_kept),
            milliseconds(native.first_token_p50_seconds),
            milliseconds(p99),
            milliseconds(growth),
            milliseconds(statistics.fmean(calls) if calls else None),
            milliseconds(max(calls, default=None)),
        ]
    )


async def lend(args: argparse.Namespace, held: rig.Rig, chosen: list[Prompt]) -> None:
    body = rig.BODY | {"max_tokens": args.max_tokens}
    with Servers(held, args.set) as servers:
        (tail,) = await servers.tails(TAILS[args.tail])
        for part in ("sweep", "bypass"):
            if part not in args.parts:
                continue
            bypass = part == "bypass"
            names = ["ours"] if bypass else args.policies
            policies = {name: await start(servers, tail, name) for name in names}
            gateway = policies[names[0]].gateway
            user = NativeUser("drafter", tail.endpoint if bypass else gateway.endpoint)
            await user.calibrate(held.session)
            work = Workload(chosen, body, repeats=args.repeats, native=user)
            route = "bypasses" if bypass else "goes through"
            results.head(f"A native user who {route} the gateway, on {args.tail}", COLUMNS)
            points = []
            for load in args.bypass_load if bypass else args.loads:
                points += await measure_load(held, work, policies, load, bypass=bypass)
                results.save(args.json, f"lending-{part}-{args.tail}", points)
            for policy in policies.values():
                policy.gateway.stop()
            if not bypass:
                lending_plot.draw(args.json / f"lending-sweep-{args.tail}.json")


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    if {"sweep", "bypass"} & set(args.parts):
        chosen = rig.short(prompts.choose(prompts.load(args.prompts), 1))[: args.count]
        await held.prefill(chosen)
        await lend(args, held, chosen)
    if "faults" in args.parts:
        await faults.measure(args, held)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=48)
    results.add_parts(parser, PARTS)
    add = parser.add_argument
    add("--count", type=int, default=4, help="of short prompts, one from each group (default: 4)")
    add("--tail", choices=[name for name in TAILS if name != "gpt2"], default="sglang")
    add("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    add("--loads", type=bench.shares, default="0,25,50,75,100", metavar="PERCENT,...")
    add("--bypass-load", type=bench.shares, default="25", metavar="PERCENT,...")
    add("--repeats", type=int, default=3, help="of the first policy, at 25%% (default: 3)")
    add("--faults", nargs="+", choices=faults.FAULTS, default=list(faults.FAULTS))
    add("--fault-tokens", type=int, default=80, help="of an answer under a fault (default: 80)")
    rig.run(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
