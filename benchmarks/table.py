"""The headline table: the gateway at its default settings, against everything else.

    python -m benchmarks.table --prompts question.jsonl [PART ...]

Each part is one run with its sides interleaved, and its first side is its baseline. On a GPU it
goes to 128 streams, and `--eagle3 HEAD` adds that. docs/benchmarks.md has the results.
"""

import argparse
import re
from pathlib import Path

from benchmarks import results, rig, rivals
from benchmarks.sides import TAILS, Servers
from benchmarks.speedup import PrimedRun
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import counters, prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Side, Workload
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.servers import PYTHON
from spectre.gateway.tools.terminal import ToolError

ROOT = Path(__file__).parents[1]
SOURCES = {
    "gateway/speculation/history.py": ("tenant", "owner"),
    "gateway/config/endpoint.py": ("credentials", "authorization"),
}
USELESS = [*PYTHON, str(Path(__file__).with_name("useless.py"))]
COLUMNS = ["Work", "Side", "Tokens/s", "Decode rate (95%)", "Worst group", "Tokens a step"]
COLUMNS += ["Throughput", "First token", "Tail busy", "Equal"]


class Table:
    def __init__(self, args: argparse.Namespace, held: rig.Rig) -> None:
        self._args, self._held = args, held
        self._prompts = prompts.load(args.prompts)
        self._stock = lambda: Side("stock SGLang", held.stock)

    async def one(self, servers: Servers) -> None:
        llama, paper, beside, plugin = await servers.tails(
            *[TAILS["llama.cpp"]] * 3, TAILS["sglang-plugin"]
        )
        beside.pin(self._held.state.target_cores)
        gateways = {
            "llama.cpp tail": await servers.gateway(llama),
            "SGLang tail with its plugin": await servers.gateway(plugin),
        }
        for length in self._args.lengths:
            settings = {"mode": "hybrid", "draft_length": length}
            gateways[f"the paper's policy, length {length}"] = await servers.gateway(
                paper, settings
            )
        # Drafting ahead would only take the core from the step that it is meant to hide behind.
        gateways["the drafter on the target's core"] = await servers.gateway(
            beside, {"mode": "ordinary"}
        )
        await self._cached("one stream", self._chosen(self._args.per_group), gateways)

    async def rewrite(self, servers: Servers) -> None:
        (tail,) = await servers.tails(TAILS["llama.cpp"])
        files = []
        for path, (old, new) in SOURCES.items():
            ask = f"Rename `{old}` to `{new}` in this file. Reply with the whole file, and no more."
            text = f"{ask}\n\n```python\n{(ROOT / path).read_text()}```"
            files.append(
                Prompt(group="rewrite", messages=[{"role": "user", "content": text}], place=path)
            )
        gateways = {"llama.cpp tail": await servers.gateway(tail)}
        await self._cached(
            "a source file again", files, gateways, max_tokens=2 * self._args.max_tokens
        )

    async def streams(self, servers: Servers) -> None:
        """On cold caches, so that throughput and the first token include the prefill."""
        name = "sglang-plugin" if machine.free_gpu_memory() else "llama.cpp"
        (good,), (bad,) = [await servers.tails(TAILS[name]) for _ in range(2)]
        gateways = {
            f"{name} tail": await servers.gateway(good),
            "a useless drafter": await servers.gateway(bad, command=USELESS),
        }
        shortest = sorted(self._prompts, key=lambda prompt: len(str(prompt.messages)))
        body = rig.BODY | {"max_tokens": self._args.max_tokens // 2, "ignore_eos": True}
        for count in self._args.streams:
            chosen = [
                Prompt(group="short", messages=shortest[at % len(shortest)].messages, place=str(at))
                for at in range(max(count * self._args.waves, 4))
            ]
            sides = [self._stock(), *(each.side(name) for name, each in gateways.items())]
            await self._run(f"{count} cold streams", Workload(chosen, body, count), sides, {})

    async def ngram(self, _: Servers) -> None:
        async with rivals.ngram(self._held, self._args.ngram_width) as server:
            await self._rival("one stream", [self._stock(), Side("SGLang's NGRAM", server)])

    async def eagle3(self, _: Servers) -> None:
        if self._args.eagle3:
            async with rivals.eagle3(self._held, self._args.eagle3) as server:
                await self._rival("one stream", [self._stock(), Side("SGLang's EAGLE3", server)])

    async def machine(self, servers: Servers) -> None:
        if machine.free_gpu_memory() is None:
            (tail,) = await servers.tails(TAILS["llama.cpp"])
            gateways = {"llama.cpp tail": await servers.gateway(tail)}
            async with rivals.sglang(self._held, whole_machine=True) as server:
                sides = [Side("stock SGLang on all cores", server)]
                sides += [each.side(name) for name, each in gateways.items()]
                await self._rival("the whole machine", sides, gateways)

    async def llama(self, _: Servers) -> None:
        async with rivals.llama(self._held, 0) as plain, rivals.llama(self._held, 4) as drafting:
            sides = [Side("llama.cpp alone", plain), Side("its own speculation", drafting)]
            await self._rival("one stream", sides)

    def _chosen(self, per_group: int) -> list[Prompt]:
        return prompts.choose(self._prompts, per_group)

    async def _cached(self, work: str, chosen: list[Prompt], gateways: dict, **changes) -> None:
        await self._held.prefill(chosen)
        body = rig.BODY | {"max_tokens": self._args.max_tokens} | changes
        sides = [self._stock(), *(each.side(name) for name, each in gateways.items())]
        await self._run(work, Workload(chosen, body, salt=rig.SALT), sides, gateways)

    async def _rival(self, work: str, sides: list[Side], gateways: dict | None = None) -> None:
        body = rig.BODY | {"max_tokens": self._args.max_tokens}
        load = Workload(self._chosen(self._args.rival_per_group), body, salt=rig.SALT)
        await self._run(work, load, sides, gateways or {})

    async def _run(self, name: str, work: Workload, sides: list[Side], gateways: dict) -> None:
        await PrimedRun(self._held, work, gateways).measure(sides)
        result = report(work, sides, interrupted=False)
        results.save(self._args.json, re.sub(r"\W+", "-", f"table {name} {sides[-1].name}"), result)
        for side, raw in zip(result.sides, sides, strict=True):
            overall, against = side.overall, side.overall.against_baseline
            groups = {
                group: part.against_baseline.decode_rate.value
                for group, part in side.groups.items()
                if part.against_baseline and part.against_baseline.decode_rate
            }
            worst = min(groups, key=groups.get) if len(groups) > 1 else None
            wall = sum(trial.wall_seconds for trial in raw.trials)
            busy = counters.total(raw.growth, "draft_call_seconds")
            cold = against and work.salt is None
            results.row(
                [
                    name,
                    side.name + f" (**{len(side.failures)} failed**)" * bool(side.failures),
                    results.number(overall.decode_rate),
                    results.speed_up(overall, interval=True),
                    f"{groups[worst]:.2f}x, {worst}" if worst else "-",
                    results.number(overall.tokens_per_step),
                    f"{against.throughput.value:.2f}x" if cold else "-",
                    f"{against.first_token_seconds.value - 1:+.0%}" if cold else "-",
                    results.percent(busy / wall if busy else None),
                    results.equal(overall),
                ]
            )


PARTS = ("one", "rewrite", "streams", "ngram", "eagle3", "machine", "llama")


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    table = Table(args, held)
    results.head("Against the first side of each kind of work", COLUMNS)
    for part in args.parts or PARTS:
        with Servers(held, args.set, streams=4 if part == "streams" else 2) as servers:
            try:
                await getattr(table, part)(servers)
            except (ToolError, stream.AnswerError) as error:
                print(f"\n**{part} did not run**: {error}\n", flush=True)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    add, streams = parser.add_argument, [1, 4, 16, 32, *[128] * bool(machine.free_gpu_memory())]
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    add("--per-group", type=int, default=2)
    add("--rival-per-group", type=int, default=1)
    add("--lengths", nargs="+", type=int, default=[3, 4], help="for the paper's policy")
    add("--streams", nargs="+", type=int, default=streams)
    add("--waves", type=int, default=1, help="of each number of streams")
    add("--ngram-width", type=int, default=5)
    add("--eagle3", metavar="HEAD", help="an EAGLE3 head for the target")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    rig.run(args, measure)


if __name__ == "__main__":
    main()
