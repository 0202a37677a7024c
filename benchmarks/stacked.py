"""What the gateway adds to a target that runs its own drafter, here SGLang's STANDALONE.

    python -m benchmarks.stacked --prompts question.jsonl [PART ...]

`lengths` times stock SGLang at each of --lengths, to find that drafter's best. `gain` has it at
--length as the baseline. In `poor` the local drafter has random weights, and the baseline is the
same tail on a target with no drafter. Each part starts two large engines of its own.
"""

import argparse
import contextlib
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import results, rig
from benchmarks.harness.sides import TAILS, Gateway, Servers
from benchmarks.speedup import USELESS, rewrites
from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import models
from spectre.gateway.tools.demo.launch import PLUGIN_FLAGS, Launch
from spectre.gateway.tools.demo.servers import stop_all
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError

METRICS = ("--enable-metrics",)
COUNTERS = {"sglang:generation_tokens_total": "tokens", "sglang:spec_verify_calls_total": "steps"}


def standalone(launch: Launch, drafter: Path, length: int, *, plugin: bool) -> Launch:
    flags = "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", str(drafter)
    flags += "--speculative-num-steps", str(length), "--speculative-eagle-topk", "1", *METRICS
    sglang = ("env", f"{TARGET_VARIABLE}=1", *launch.sglang) if plugin else launch.sglang
    return replace(launch, target_flags=flags, sglang=sglang)


class CountedRun(Run):
    """Takes each side's acceptance length from its engine's own counters, stock or not."""

    def __init__(
        self,
        held: rig.Rig,
        work: Workload,
        engines: dict[str, Endpoint],
        primed: dict[str, Gateway],
    ) -> None:
        super().__init__(held.session, work)
        self.counts = {name: Counter[str]() for name in engines}
        self._engines, self._primed = engines, primed

    async def time(self, side: Side, wave: list[Prompt], *rest: Any) -> None:
        if side.name in self._primed:
            await self._primed[side.name].prime(wave)
        before = await self._read(self._engines[side.name])
        await super().time(side, wave, *rest)
        self.counts[side.name] += await self._read(self._engines[side.name]) - before
        self.counts[side.name]["tokens"] -= len(wave)  # the prefill's

    async def _read(self, engine: Endpoint) -> Counter[str]:
        async with self._session.get(f"{engine.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        totals = Counter[str]()
        for sample in (sample for family in families for sample in family.samples):
            if sample.name in COUNTERS:
                totals[COUNTERS[sample.name]] += round(sample.value)
        return totals


class Parts:
    """A method for each part."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._all = prompts.load(args.prompts)
        self._chosen = prompts.choose(self._all, args.per_group)
        self._drafter = models.find(demo.DRAFTER)
        models.download(self._drafter)

    async def lengths(self) -> None:
        """Each beside --length, on short prompts, since each engine has to prefill them anew."""
        chosen, usual = prompts.choose(rig.short(self._all), 1), self._args.length
        for length in self._args.lengths:

            def engines(one: Launch, other: Launch, length: int = length) -> tuple[Launch, Launch]:
                return self._local(one, length, plugin=False), self._local(other, usual, False)

            async with self._rig(engines) as (held, _):
                sides = {f"length {usual}": held.stock, f"length {length}": held.plugin}
                await self._run(held, f"length {length}", chosen, sides, {})

    async def gain(self) -> None:
        def engines(plugin: Launch, stock: Launch) -> tuple[Launch, Launch]:
            length = self._args.length
            return self._local(plugin, length, True), self._local(stock, length, False)

        async with self._rig(engines) as (held, servers):
            good, bad, dead = await servers.tails(*[TAILS["llama.cpp"]] * 3)
            gateways = {
                "the 135M as the tail": await servers.gateway(good),
                "a useless tail": await servers.gateway(bad, command=USELESS),
                "a dead tail": await servers.gateway(dead),
            }
            stop_all([dead.server])
            sides = {"stock STANDALONE": held.stock} | dict.fromkeys(gateways, held.plugin)
            untagged = {"the plugin with no drafts": held.plugin}
            await self._run(held, "Spec-Bench", self._chosen, sides | untagged, gateways)
            del sides["a useless tail"]
            await self._run(held, "a code edit", rewrites(), sides, gateways, scale=2)

    async def poor(self) -> None:
        with _random_copy(self._drafter.folder) as drafter:

            def engines(plugin: Launch, other: Launch) -> tuple[Launch, Launch]:
                alone = replace(other, target_flags=(*PLUGIN_FLAGS, *METRICS))
                return standalone(plugin, drafter, self._args.length, plugin=True), alone

            async with self._rig(engines) as (held, servers):
                sides = {"the tail alone": held.stock, "beside a poor drafter": held.plugin}
                gateways = {}
                for name, engine in sides.items():
                    (tail,) = await servers.tails(TAILS["llama.cpp"])
                    gateways[name] = await servers.gateway(tail, {"urls": [engine.url]})
                await self._run(held, "a poor local drafter", self._chosen, sides, gateways)

    def _local(self, launch: Launch, length: int, plugin: bool) -> Launch:
        return standalone(launch, self._drafter.folder, length, plugin=plugin)

    @contextlib.asynccontextmanager
    async def _rig(self, engines: rig.Engines) -> AsyncIterator[tuple[rig.Rig, Servers]]:
        async with rig.connect(self._args.target, self._args.port, engines) as held:
            with Servers(held, self._args.set) as servers:
                yield held, servers

    async def _run(
        self,
        held: rig.Rig,
        title: str,
        chosen: list[Prompt],
        engines: dict[str, Endpoint],
        gateways: dict[str, Gateway],
        scale: int = 1,
    ) -> None:
        """A side for each of `engines`, through its gateway if it has one. `scale`s the answers."""
        await held.prefill(chosen)
        body = rig.BODY | {"max_tokens": scale * self._args.max_tokens}
        work = Workload(chosen, body, salt=rig.SALT)
        sides = [
            gateways[name].side(name) if name in gateways else Side(name, engine)
            for name, engine in engines.items()
        ]
        primed = {name: each for name, each in gateways.items() if not each.tail.server.exited()}
        run = CountedRun(held, work, engines, primed)
        await run.measure(sides)
        result = report(work, sides, interrupted=False)
        results.save(self._args.json, re.sub(r"\W+", "-", f"stacked {title}"), result)
        results.show(title, result)
        results.head(None, ["Side", "Acceptance length", "Over the baseline's"])
        lengths = {name: count["tokens"] / count["steps"] for name, count in run.counts.items()}
        for name, length in lengths.items():
            results.row([name, f"{length:.2f}", f"{length / lengths[sides[0].name]:.3f}x"])


@contextlib.contextmanager
def _random_copy(model: Path) -> Any:
    """A model of the same shape and vocabulary, with the weights that training starts from."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(folder)
        yield Path(folder)


async def measure(args: argparse.Namespace) -> None:
    parts = Parts(args)
    for name in args.parts:
        await getattr(parts, name)()


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    results.add_parts(parser, ("lengths", "gain", "poor"))
    add = parser.add_argument
    add("--per-group", type=int, default=1)
    add("--length", type=int, default=3, help="of the local drafter's drafts")
    add("--lengths", nargs="+", type=int, default=[2, 5], help="for `lengths`")
    try:
        signal = run_until_signalled(measure(parser.parse_args()))
    except ToolError as error:
        sys.exit(f"error: {error}")
    sys.exit(signal and 128 + signal)


if __name__ == "__main__":
    main()
