"""One stream on this checkout and on another, each with its own target, tail and gateway.

    python -m benchmarks.release --against CHECKOUT --prompts question.jsonl [PART ...]

The sides take turns, prompt by prompt. Each part prints its figures over the other checkout, and
over a few steps of this checkout's target without drafts. `greedy` adds the hindsight ceiling.
`sampled` is at temperature 1, with the drafter plugin; seeds give both sides the same answers.
"""

import argparse
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import checkouts, hindsight, long_texts, results, rig
from benchmarks.harness.sides import PACE_TOKENS, TAILS, Gateway, PrimedRun, Servers
from benchmarks.speedup import rewrites
from spectre.gateway.tools import profiles
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.figures import decode_rate, figures
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import models
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.demo.servers import GATEWAY
from spectre.gateway.tools.demo.sglang import SGLANG

PARTS = ("greedy", "rewrite", "sampled", "long")
PLAIN = "no drafts"


class PairedRun(PrimedRun):
    """Both targets prefill a prompt just before its turn, since their pools hold only a few."""

    def __init__(self, held: rig.Rig, work: Workload, gateways: dict[str, Gateway]) -> None:
        super().__init__(held, work, gateways)
        self._held, self._prefilled = held, None
        short = work.body | {"max_tokens": PACE_TOKENS, "ignore_eos": True}
        self._plain = Run(held.session, replace(work, body=short))

    async def time(self, side: Side, wave: list[Prompt], *rest: Any) -> None:
        if wave != self._prefilled:
            await self._held.prefill(wave)
            self._prefilled = wave
        await (self._plain if side.name == PLAIN else super()).time(side, wave, *rest)

    async def _ask(self, side: Side, messages: Any, salt: str, **changes: Any) -> Any:
        """With one seed for all, the prompts would share their noise and not be independent."""
        seed = zlib.crc32(ascii(messages).encode())
        return await super()._ask(side, messages, salt, seed=seed, **changes)


class Parts:
    """A method for each part. The rig's `stock` engine is the other checkout's target."""

    def __init__(self, args: argparse.Namespace, held: rig.Rig, servers: Servers) -> None:
        self._args, self._held, self._servers = args, held, servers
        self._all = rig.load_prompts(args)
        self._chosen = prompts.choose(self._all, args.per_group)

    async def greedy(self) -> None:
        gateways = await self._gateways("llama.cpp")
        ours = await self._compare(
            "greedy", self._chosen, gateways, return_output_ids_in_sglext=True
        )
        profile = await profiles.fetch(self._held.session, gateways[ours.name].endpoint, None)
        traces = self._traces(ours)
        measured = decode_rate([trial.answer for trial in ours.trials])
        results.head(None, ["With hindsight (simulated)", "Tokens/s", "This checkout's share"])
        for name, free in (("waiting for right drafts", False), ("with free drafts", True)):
            ceiling = hindsight.decode_rate(traces, profile, free_drafts=free)
            results.row([name, f"{ceiling:.2f}", f"{measured / ceiling:.0%}"])

    async def rewrite(self) -> None:
        gateways = await self._gateways("llama.cpp")
        await self._compare("rewrite", rewrites(), gateways, max_tokens=2 * self._args.max_tokens)

    async def sampled(self) -> None:
        gateways = await self._gateways("sglang-plugin")
        await self._compare("sampled", self._chosen, gateways, temperature=1)

    async def long(self) -> None:
        args, gateways = self._args, await self._gateways("llama.cpp")
        chosen = await long_texts.build(self._all, args.count, args.tokens, self._held.count_tokens)
        for gateway in gateways.values():
            await gateway.time_prefills(self._all)
        await self._compare("long", chosen, gateways)

    async def _gateways(self, tail_kind: str) -> dict[str, Gateway]:
        """The other checkout's first."""
        servers, sides = self._servers, dict(reversed(checkouts.sides(self._args.against).items()))
        programs = (checkouts.program(servers.logs, each, SGLANG) for each in sides.values())
        tails = await servers.tails(*(replace(TAILS[tail_kind], sglang=each) for each in programs))
        targets = self._held.stock, self._held.plugin
        gateways = {}
        for (name, checkout), tail, target in zip(sides.items(), tails, targets, strict=True):
            command = [*checkouts.program(servers.logs, checkout, GATEWAY)]
            gateways[name] = await servers.gateway(tail, {"urls": [target.url]}, command=command)
        return gateways

    async def _compare(
        self, title: str, chosen: list[Prompt], gateways: dict[str, Gateway], **changes: Any
    ) -> Side:
        """Returns this checkout's side."""
        body = rig.BODY | {"max_tokens": self._args.max_tokens} | changes
        work = Workload(chosen, body, salt=rig.SALT)
        plain = Side(PLAIN, self._held.plugin)
        drafted = [gateway.side(name) for name, gateway in gateways.items()]
        await PairedRun(self._held, work, gateways).measure([plain, *drafted])
        result = report(work, drafted, interrupted=False)
        results.save(self._args.json, f"release-{title}", result)
        results.show(title, result)
        # The plain answers are short, so only their decode rate compares.
        rate = decode_rate([trial.answer for trial in plain.trials])
        results.head(None, ["Side", f"Speed-up over no drafts, at {rate:.2f} tokens/s"])
        for side in drafted:
            results.row(
                [side.name, results.speed_up(figures(side.trials, plain.trials), interval=True)]
            )
        return drafted[-1]

    def _traces(self, side: Side) -> list[hindsight.Trace]:
        encoded = hindsight.encode([trial.prompt for trial in side.trials], self._held.state.target)
        pairs = zip(encoded, side.trials, strict=True)
        traces = [{"prompt": ids, "answer": list(trial.answer.ids)} for ids, trial in pairs]
        hindsight.add_guesses(traces, models.find(demo.DRAFTER).folder)
        return traces


async def measure(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as links:

        def engines(ours: Launch, other: Launch) -> tuple[Launch, Launch]:
            program = checkouts.program(Path(links), args.against, SGLANG)
            return ours, replace(other, target_flags=ours.target_flags, sglang=program)

        async with rig.connect(args.target, args.port, engines) as held:
            for name in args.parts:
                with Servers(held, args.set) as servers:
                    await getattr(Parts(args, held, servers), name)()


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=96)
    results.add_parts(parser, PARTS)
    add = parser.add_argument
    add("--against", type=Path, metavar="CHECKOUT", required=True)
    add("--per-group", type=int, default=6, help="default: 6")
    add("--count", type=int, default=6, help="of long prompts (default: 6)")
    add("--tokens", type=int, default=2950, help="of each long prompt, at least")
    args = parser.parse_args()
    if not args.prompts:
        parser.error("--prompts is needed")
    rig.until_signalled(measure(args))


if __name__ == "__main__":
    main()
