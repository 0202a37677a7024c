"""What lending a tail costs its own user, and what a faulty tail costs the target.

    python -m benchmarks.lending --prompts question.jsonl [sweep] [bypass] [faults]

sweep: a native user keeps the tail busy through the gateway, under three policies. The baseline
is stock SGLang beside the same user, who is then undisturbed. All four take turns, by prompt.
bypass: our policy, with the user going straight to the tail.
faults: see benchmarks/harness/faults.py.
"""

import argparse
from pathlib import Path

from benchmarks.harness import faults, lending_plot, results, rig
from benchmarks.harness.sides import TAILS, Gateway, Servers
from spectre.gateway.tools.bench import command as bench
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.native_load import NativeUser
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import Report, report
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo.servers import PYTHON

PARTS = ("sweep", "bypass", "faults")
UNLIMITED = {"max_slowdown": "100%", "draft_steps": 1_000_000}
UNTAGGED = [*PYTHON, str(Path(__file__).parent / "harness/untagged.py")]
POLICIES = {  # the arguments of each one's gateway
    "ours": {},
    "tags": {"drafter": UNLIMITED},
    "none": {"drafter": UNLIMITED, "command": UNTAGGED},
}
LABELS = {"ours": "ours", "tags": "priority tags alone", "none": "no scheduling"}


async def measure_load(
    held: rig.Rig, work: Workload, policies: dict[str, Gateway], load: float, *, bypass: bool
) -> Report:
    """The first policy is the one that is repeated."""
    assert work.native
    stock = Side("stock", held.stock)
    sides = [stock, *(gateway.side(LABELS[name]) for name, gateway in policies.items())]
    if bypass:
        for side in sides:
            side.native_server = work.native.server
    run = Run(held.session, work)
    turn = 0
    for repeat in range(work.repeats):
        taking = sides[:2] if repeat else sides
        for prompt in work.prompts:
            first, turn = turn % len(taking), turn + 1
            for side in taking[first:] + taking[:first]:
                await run.time(side, [prompt], [rig.SALT], repeat, load)
    return report(work, sides, interrupted=False)


async def lend(args: argparse.Namespace, held: rig.Rig, chosen: list[Prompt]) -> None:
    body = rig.BODY | {"max_tokens": args.max_tokens}
    with Servers(held, args.set) as servers:
        (tail,) = await servers.tails(TAILS[args.tail])
        for part in ("sweep", "bypass"):
            if part not in args.parts:
                continue
            bypass = part == "bypass"
            names = ["ours"] if bypass else args.policies
            policies = {name: await servers.gateway(tail, **POLICIES[name]) for name in names}
            gateway = policies[names[0]]
            user = NativeUser("drafter", tail.endpoint if bypass else gateway.endpoint)
            await user.calibrate(held.session)
            work = Workload(chosen, body, repeats=args.repeats, native=user)
            route = "bypasses" if bypass else "goes through"
            reports = []
            for load in args.bypass_load if bypass else args.loads:
                reports.append(await measure_load(held, work, policies, load, bypass=bypass))
                results.show(f"A native user who {route} the gateway, on {args.tail}", reports[-1])
                results.save(args.json, f"lending-{part}-{args.tail}", reports)
            for each in policies.values():
                each.stop()
            if not bypass:
                lending_plot.draw(args.json / f"lending-sweep-{args.tail}.json")


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    if {"sweep", "bypass"} & set(args.parts):
        chosen = rig.short(prompts.choose(rig.load_prompts(args), 1))[: args.count]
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
    add("--repeats", type=int, default=3, help="of the first policy (default: 3)")
    add("--faults", nargs="+", choices=faults.FAULTS, default=list(faults.FAULTS))
    add("--fault-tokens", type=int, default=80, help="of an answer under a fault (default: 80)")
    rig.run(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
