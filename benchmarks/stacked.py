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
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import results, rig
from benchmarks.harness.sides import TAILS, Gateway, PrimedRun, Servers
from benchmarks.speedup import USELESS, rewrites
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Side, Workload
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import models
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.demo.servers import stop_all
from spectre.gateway.tools.demo.sglang import PLUGIN_FLAGS


class Parts:
    """A method for each part."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._all = rig.load_prompts(args)
        self._chosen = prompts.choose(self._all, args.per_group)
        self._drafter = models.find(demo.DRAFTER)
        models.download(self._drafter)

    async def lengths(self) -> None:
        """Each beside --length, on short prompts, since each engine has to prefill them anew."""
        chosen, usual = prompts.choose(rig.short(self._all), 1), self._args.length
        for length in self._args.lengths:

            def engines(one: Launch, stock: Launch, length: int = length) -> tuple[Launch, Launch]:
                return self._local(replace(one, target_flags=()), length), self._local(stock, usual)

            async with self._rig(engines) as (held, _):
                sides = [Side(f"length {usual}", held.stock), Side(f"length {length}", held.plugin)]
                await self._run(held, f"length {length}", chosen, sides, {})

    async def gain(self) -> None:
        def engines(plugin: Launch, stock: Launch) -> tuple[Launch, Launch]:
            return self._local(plugin, self._args.length), self._local(stock, self._args.length)

        async with self._rig(engines) as (held, servers):
            good, bad, dead = await servers.tails(*[TAILS["llama.cpp"]] * 3)
            gateways = {"the 135M as the tail": await servers.gateway(good)}
            gateways["a dead tail"] = await servers.gateway(dead)
            stop_all([dead.server])
            sides = [Side("stock STANDALONE", held.stock)]
            await self._run(held, "a code edit", rewrites(), sides, gateways, scale=2)
            gateways["a useless tail"] = await servers.gateway(bad, command=USELESS)
            sides = [Side("stock STANDALONE", held.stock), Side("the plugin alone", held.plugin)]
            await self._run(held, "Spec-Bench", self._chosen, sides, gateways)

    async def poor(self) -> None:
        with _random_copy(self._drafter.folder) as drafter:

            def engines(plugin: Launch, other: Launch) -> tuple[Launch, Launch]:
                poor = replace(self._local(plugin, self._args.length), local_drafter=drafter)
                return poor, replace(other, target_flags=PLUGIN_FLAGS)

            async with self._rig(engines) as (held, servers):
                targets = {"the tail alone": held.stock, "beside a poor drafter": held.plugin}
                gateways = {}
                for name, engine in targets.items():
                    (tail,) = await servers.tails(TAILS["llama.cpp"])
                    gateways[name] = await servers.gateway(tail, {"urls": [engine.url]})
                await self._run(held, "a poor local drafter", self._chosen, [], gateways)

    def _local(self, launch: Launch, length: int) -> Launch:
        return replace(launch, local_drafter=self._drafter, local_length=length)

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
        sides: list[Side],
        gateways: dict[str, Gateway],
        scale: int = 1,
    ) -> None:
        """The gateways' sides come after `sides`. `scale` lengthens the answers."""
        await held.prefill(chosen)
        body = rig.BODY | {"max_tokens": scale * self._args.max_tokens}
        work = Workload(chosen, body, salt=rig.SALT)
        sides = [*sides, *(gateway.side(name) for name, gateway in gateways.items())]
        primed = {name: each for name, each in gateways.items() if not each.tail.server.exited()}
        await PrimedRun(held, work, primed).measure(sides)
        result = report(work, sides, interrupted=False)
        results.save(self._args.json, re.sub(r"\W+", "-", f"stacked {title}"), result)
        results.show(title, result)
        results.head(None, ["Side", "Acceptance length", "Over the baseline's"])
        lengths = {side.name: side.overall.tokens_per_step or 0 for side in result.sides}
        for name, length in lengths.items():
            results.row([name, f"{length:.2f}", f"{length / lengths[sides[0].name]:.3f}x"])


@contextlib.contextmanager
def _random_copy(model: Path) -> Iterator[models.Model]:
    """A model of the same shape and vocabulary, with the weights that training starts from."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(folder)
        yield models.find(folder)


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
    add("--length", type=int, default=5, help="of the local drafter's drafts")
    add("--lengths", nargs="+", type=int, default=[3, 4], help="for `lengths`")
    rig.until_signalled(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
