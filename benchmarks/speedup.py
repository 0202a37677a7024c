"""The gateway's speed-up over stock SGLang on the target's own cores, and that of its rivals.

    python -m benchmarks.speedup --prompts question.jsonl [PART ...]

Each table is one run with its sides interleaved, and its first side is its baseline. The default
parts give the headline figures. On a GPU they go to 128 streams, and `--eagle3 HEAD` adds that.
`greedy` has a side for each of --tails.
docs/benchmarks.md has the method and the results.
"""

import argparse
import re
from pathlib import Path
from typing import Any

from benchmarks.harness import checkouts, results, rig, rivals
from benchmarks.harness.servers import ROOT
from benchmarks.harness.sides import TAILS, Gateway, PrimedRun, Servers
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Side, Workload
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.servers import GATEWAY, PYTHON
from spectre.gateway.tools.terminal import ToolError

HEADLINE_PARTS = ("one", "rewrite", "streams", "ngram", "eagle3", "machine", "llama")
# The text tail gets `engine: openai`.
KINDS = TAILS | {"text": TAILS["llama.cpp"]}
RENAMES = {
    "gateway/speculation/history.py": ("tenant", "owner"),
    "gateway/config/endpoint.py": ("credentials", "authorization"),
}
SHORTEST = 32  # prompts, which `streams` takes in turn
USELESS = [*PYTHON, str(ROOT / "benchmarks/harness/useless.py")]

Gateways = dict[str, Gateway]  # by the name of their side


def rewrites() -> list[Prompt]:
    """The code edit: source files to be written out again with one name changed."""
    files = []
    for path, (old, new) in RENAMES.items():
        ask = f"Rename `{old}` to `{new}` in this file. Reply with the whole file, and no more."
        text = f"{ask}\n\n```python\n{(ROOT / path).read_text()}```"
        files.append(Prompt(path, "rewrite", [{"role": "user", "content": text}]))
    return files


class Parts:
    """A method for each part."""

    def __init__(self, args: argparse.Namespace, held: rig.Rig) -> None:
        self._args, self._held = args, held
        self._all = rig.load_prompts(args)
        self._chosen = prompts.choose(self._all, args.per_group)

    async def one(self, servers: Servers) -> None:
        llama, paper, beside, plugin = await servers.tails(
            *[TAILS["llama.cpp"]] * 3, TAILS["sglang-plugin"]
        )
        rig.pin(beside.server.descendants(), self._held.state.target_cores)
        gateways = {
            "llama.cpp tail": await servers.gateway(llama),
            "SGLang tail with its plugin": await servers.gateway(plugin),
        }
        for length in self._args.lengths:
            gateway = await servers.gateway(paper, {"mode": "hybrid", "draft_length": length})
            gateways[f"the paper's policy, length {length}"] = gateway
        # Drafting ahead would only take the core from the step that it is meant to hide behind.
        gateway = await servers.gateway(beside, {"mode": "ordinary"})
        gateways["the drafter on the target's core"] = gateway
        await self._cached("one stream", self._chosen, gateways)

    async def rewrite(self, servers: Servers) -> None:
        gateways, tokens = await _llama_tail(servers), 2 * self._args.max_tokens
        await self._cached("a source file again", rewrites(), gateways, max_tokens=tokens)

    async def streams(self, servers: Servers) -> None:
        name = "sglang-plugin" if machine.free_gpu_memory() else "llama.cpp"
        (good,), (bad,) = [await servers.tails(TAILS[name]) for _ in range(2)]
        gateways = {
            f"{name} tail": await servers.gateway(good),
            "a useless drafter": await servers.gateway(bad, command=USELESS),
        }
        if against := self._args.against:
            (tail,) = await servers.tails(TAILS[name])
            command = checkouts.program(servers.logs, against, GATEWAY)
            gateways["the other checkout"] = await servers.gateway(tail, command=[*command])
        shortest = sorted(self._all, key=lambda prompt: len(str(prompt.messages)))[:SHORTEST]
        body = self._body(max_tokens=self._args.max_tokens // 2, ignore_eos=True)
        for count in self._args.streams:
            chosen = [
                Prompt(str(at), "short", shortest[at % len(shortest)].messages)
                for at in range(count * self._args.waves)
            ]
            await self._run(f"{count} cold streams", Workload(chosen, body, count), gateways)

    async def ngram(self, _: Servers) -> None:
        async with rivals.ngram(self._held, self._args.ngram_width) as server:
            await self._rival("one stream", [self._stock(), Side("SGLang's NGRAM", server)], {})

    async def eagle3(self, _: Servers) -> None:
        if not self._args.eagle3:
            return
        async with rivals.eagle3(self._held, self._args.eagle3) as server:
            await self._rival("one stream", [self._stock(), Side("SGLang's EAGLE3", server)], {})

    async def machine(self, servers: Servers) -> None:
        if machine.free_gpu_memory() is None:
            gateways = await _llama_tail(servers)
            async with rivals.sglang(self._held, whole_machine=True) as server:
                baseline = Side("stock SGLang on all cores", server)
                await self._rival("the whole machine", [baseline], gateways)

    async def llama(self, _: Servers) -> None:
        async with rivals.llama(self._held, 0) as plain, rivals.llama(self._held, 4) as drafting:
            sides = [Side("llama.cpp alone", plain), Side("its own speculation", drafting)]
            await self._rival("one stream", sides, {})

    async def greedy(self, servers: Servers) -> None:
        gateways = {}
        for name in self._args.tails:
            (tail,) = await servers.tails(KINDS[name])
            drafter = {"engine": "openai"} if name == "text" else {}
            gateways[name] = await servers.gateway(tail, drafter=drafter)
        await self._cached("greedy", self._chosen, gateways)

    async def sampled(self, servers: Servers) -> None:
        await self._cached("sampled", self._chosen, await _llama_tail(servers), temperature=0.7)

    def _stock(self) -> Side:
        return Side("stock SGLang", self._held.stock)

    def _body(self, **changes: Any) -> dict[str, Any]:
        return rig.BODY | {"max_tokens": self._args.max_tokens} | changes

    async def _cached(
        self, title: str, chosen: list[Prompt], gateways: Gateways, **changes: Any
    ) -> None:
        await self._held.prefill(chosen)
        work = Workload(chosen, self._body(**changes), salt=rig.SALT)
        await self._run(title, work, gateways)

    async def _rival(self, title: str, sides: list[Side], gateways: Gateways) -> None:
        chosen = prompts.choose(self._all, self._args.rival_per_group)
        await self._run(title, Workload(chosen, self._body(), salt=rig.SALT), gateways, sides)

    async def _run(
        self, title: str, work: Workload, gateways: Gateways, engines: list[Side] | None = None
    ) -> None:
        """Work with no salt meets cold caches, so that its figures include the prefill."""
        sides = engines or [self._stock()]
        sides += [gateway.side(name) for name, gateway in gateways.items()]
        interrupted = True
        try:
            await PrimedRun(self._held, work, gateways if work.salt else {}).measure(sides)
            interrupted = False
        finally:
            result = report(work, sides, interrupted=interrupted)
            results.save(self._args.json, re.sub(r"\W+", "-", f"{title} {sides[-1].name}"), result)
            results.show(title, result)


async def _llama_tail(servers: Servers) -> Gateways:
    (tail,) = await servers.tails(TAILS["llama.cpp"])
    return {"llama.cpp tail": await servers.gateway(tail)}


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    parts = Parts(args, held)
    for name in args.parts:
        with Servers(held, args.set, streams=4 if name == "streams" else 2) as servers:
            try:
                await getattr(parts, name)(servers)
            except (ToolError, stream.AnswerError) as error:
                print(f"\n**{name} did not run**: {error}\n", flush=True)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    results.add_parts(parser, (*HEADLINE_PARTS, "greedy", "sampled"), default=HEADLINE_PARTS)
    streams = [1, 4, 16, 32, 128] if machine.free_gpu_memory() else [1, 4, 16, 32]
    add = parser.add_argument
    add("--per-group", type=int, default=2)
    add("--rival-per-group", type=int, default=1)
    add("--lengths", nargs="+", type=int, default=[3, 4], help="for the paper's policy")
    add("--streams", nargs="+", type=int, default=streams)
    add("--waves", type=int, default=12, help="of each number of streams")
    add("--ngram-width", type=int, default=5)
    add("--against", type=Path, metavar="CHECKOUT", help="its gateway is a side of `streams`")
    add("--eagle3", metavar="HEAD", help="an EAGLE3 head for the target")
    add("--tails", nargs="+", choices=KINDS, default=["llama.cpp"], help="for `greedy`")
    rig.run(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
