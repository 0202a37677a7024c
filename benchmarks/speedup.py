"""The gateway's speed-up over stock SGLang on the target's own cores, and that of its rivals.

    python -m benchmarks.speedup --prompts question.jsonl [PART ...]

Each table is one run with its sides interleaved, and its first side is its baseline. The default
parts give the headline figures. On a GPU they go to 128 streams, and `--eagle3 HEAD` adds that.
The other parts have a side for each of --tails and --modes, in as few runs as the memory allows.
docs/benchmarks.md has the method and the results.
"""

import argparse
import re
from typing import Any

from benchmarks.harness import results, rig, rivals
from benchmarks.harness.servers import ROOT
from benchmarks.harness.sides import TAIL_BYTES, TAILS, Gateway, PrimedRun, Servers
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Side, Workload
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.servers import PYTHON
from spectre.gateway.tools.terminal import ToolError, log

HEADLINE_PARTS = ("one", "rewrite", "streams", "ngram", "eagle3", "machine", "llama")
TAIL_PARTS = ("greedy", "first-token", "sampled", "json", "cached-streams")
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
RENAMES = {
    "gateway/speculation/history.py": ("tenant", "owner"),
    "gateway/config/endpoint.py": ("credentials", "authorization"),
}
USELESS = [*PYTHON, str(ROOT / "benchmarks/harness/useless.py")]

Gateways = dict[str, Gateway]  # by the name of their side


class Parts:
    """A method for each of HEADLINE_PARTS, and `with_tails` for the others."""

    def __init__(self, args: argparse.Namespace, held: rig.Rig) -> None:
        self._args, self._held = args, held
        self._all = prompts.load(args.prompts)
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
        files = []
        for path, (old, new) in RENAMES.items():
            ask = f"Rename `{old}` to `{new}` in this file. Reply with the whole file, and no more."
            text = f"{ask}\n\n```python\n{(ROOT / path).read_text()}```"
            files.append(Prompt(path, "rewrite", [{"role": "user", "content": text}]))
        gateways, tokens = await _llama_tail(servers), 2 * self._args.max_tokens
        await self._cached("a source file again", files, gateways, max_tokens=tokens)

    async def streams(self, servers: Servers) -> None:
        name = "sglang-plugin" if machine.free_gpu_memory() else "llama.cpp"
        (good,), (bad,) = [await servers.tails(TAILS[name]) for _ in range(2)]
        gateways = {
            f"{name} tail": await servers.gateway(good),
            "a useless drafter": await servers.gateway(bad, command=USELESS),
        }
        shortest = sorted(self._all, key=lambda prompt: len(str(prompt.messages)))
        body = self._body(max_tokens=self._args.max_tokens // 2, ignore_eos=True)
        for count in self._args.streams:
            chosen = [
                Prompt(str(at), "short", shortest[at % len(shortest)].messages)
                for at in range(max(count * self._args.waves, 4))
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

    async def with_tails(self, part: str, gateways: Gateways) -> None:
        half = self._chosen[: len(self._chosen) // 2]
        match part:
            case "greedy":
                await self._cached(part, self._chosen, gateways)
            case "first-token":
                work = Workload(rig.short(self._chosen), self._body(max_tokens=2))
                await self._run(part, work, gateways)
            case "sampled":
                await self._cached(part, half, gateways, temperature=0.7)
            case "json":
                await self._cached(part, half, gateways, response_format=JSON)
            case "cached-streams":
                await self._cached(part, self._chosen[:8], gateways, streams=4)

    def _stock(self) -> Side:
        return Side("stock SGLang", self._held.stock)

    def _body(self, **changes: Any) -> dict[str, Any]:
        return rig.BODY | {"max_tokens": self._args.max_tokens} | changes

    async def _cached(
        self, title: str, chosen: list[Prompt], gateways: Gateways, streams: int = 1, **changes: Any
    ) -> None:
        await self._held.prefill(chosen)
        work = Workload(chosen, self._body(**changes), streams, salt=rig.SALT)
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
            title += " (interrupted)" if interrupted else ""
            results.show_sides(title, result, sides, cold=not work.salt)


async def _llama_tail(servers: Servers) -> Gateways:
    (tail,) = await servers.tails(TAILS["llama.cpp"])
    return {"llama.cpp tail": await servers.gateway(tail)}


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


async def start(tails: list[str], modes: list[str], servers: Servers) -> Gateways:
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


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    parts = Parts(args, held)
    for name in (name for name in args.parts if name in HEADLINE_PARTS):
        with Servers(held, args.set, streams=4 if name == "streams" else 2) as servers:
            try:
                await getattr(parts, name)(servers)
            except (ToolError, stream.AnswerError) as error:
                print(f"\n**{name} did not run**: {error}\n", flush=True)
    names = [name for name in args.parts if name in TAIL_PARTS]
    runs = batches(args.tails, machine.free_memory()) if names else []
    if len(runs) > 1:
        log(f"For lack of memory, in {len(runs)} runs: {'; '.join(map(', '.join, runs))}")
    for tails in runs:
        with Servers(held, args.set, streams=4 if "cached-streams" in names else 2) as servers:
            if gateways := await start(tails, args.modes, servers):
                for name in names:
                    await parts.with_tails(name, gateways)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    results.add_parts(parser, HEADLINE_PARTS + TAIL_PARTS, default=HEADLINE_PARTS)
    streams = [1, 4, 16, 32, 128] if machine.free_gpu_memory() else [1, 4, 16, 32]
    add = parser.add_argument
    add("--per-group", type=int, default=2)
    add("--rival-per-group", type=int, default=1)
    add("--lengths", nargs="+", type=int, default=[3, 4], help="for the paper's policy")
    add("--streams", nargs="+", type=int, default=streams)
    add("--waves", type=int, default=1, help="of each number of streams")
    add("--ngram-width", type=int, default=5)
    add("--eagle3", metavar="HEAD", help="an EAGLE3 head for the target")
    add("--tails", nargs="+", choices=KINDS, default=["llama.cpp"], help="for parts from greedy on")
    add("--modes", nargs="+", choices=MODES, default=["auto"], help="a side for each, and tail")
    rig.run(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
