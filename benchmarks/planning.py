"""How near `spectre plan` comes to this machine's measured speed-ups.

    python -m benchmarks.planning --prompts question.jsonl

Each tail's gateway first answers other prompts, which gives its profile. All answers are equally
long, since a plan is for a constant number of streams.
"""

import argparse

from benchmarks.harness import results, rig
from benchmarks.harness.sides import TAILS, PrimedRun, Servers
from spectre.gateway.simulation.predict import speed_up
from spectre.gateway.tools import profiles
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Side, Workload
from spectre.gateway.tools.formatting import format_number

COLUMNS = ["Tail", "Streams", "Measured (95%)", "Predicted", "Error", "Tokens a step"]
FEW = 8  # prompts, where the streams are fewer


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    most = max(FEW, *args.streams)
    chosen = rig.short(prompts.choose(rig.load_prompts(args), most))
    measured, others = chosen[:most], chosen[most : 2 * most]
    await held.prefill(measured + others)

    async def run(some, streams, tokens, sides):
        body = rig.BODY | {"max_tokens": tokens, "ignore_eos": True}
        work = Workload(some[: max(FEW, streams)], body, streams, salt=rig.SALT)
        await PrimedRun(held, work, gateways if streams == 1 else {}).measure(sides)
        return report(work, sides, interrupted=False)

    def all_sides():
        return [Side("stock", held.stock), *(each.side(name) for name, each in gateways.items())]

    with Servers(held, args.set, streams=4) as servers:
        tails = await servers.tails(*(TAILS[name] for name in args.tails))
        gateways = {n: await servers.gateway(t) for n, t in zip(args.tails, tails, strict=True)}
        for streams in sorted(set(args.streams) - {1}, reverse=True):
            await run(others, streams, args.max_tokens // 3, all_sides()[1:])
        plain, *drafted = all_sides()
        await run(others, 1, args.max_tokens, [plain, *drafted])
        found = {}
        for side in drafted:
            profile = await profiles.fetch(held.session, side.server, "target")
            found[side.name] = profiles.with_interference(profile, plain, side, 1)
            results.save(args.json, f"profile-{side.name}", found[side.name])
        results.head("Predicted from a profile of other prompts", COLUMNS)
        for streams in args.streams:
            result = await run(measured, streams, args.max_tokens, all_sides())
            results.save(args.json, f"planning-{streams}", result)
            for side in result.sides[1:]:
                predicted, overall = speed_up(found[side.name], streams), side.overall
                error = predicted / overall.against_baseline.decode_rate.value - 1
                cells = [results.speed_up(overall, interval=True), f"{predicted:.2f}x"]
                cells += [f"{error:+.0%}", format_number(overall.tokens_per_step)]
                results.row([side.name, streams, *cells])


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=64)
    parser.add_argument("--tails", nargs="+", choices=TAILS, default=["llama.cpp", "sglang"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 4, 16])
    rig.run(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
