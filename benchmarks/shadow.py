"""Does shadow mode measure the acceptance that real drafting then finds?

    python -m benchmarks.shadow [--target MODEL] [--tail llama.cpp] [--prompts FILE]

The same prompts go through a gateway in shadow mode, then through one that drafts, for each
of --modes. The first sends no tags, so the engine answers as a stock one.
"""

import argparse
import json
from typing import Any

from benchmarks.harness import results, rig, sides
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.figures import decode_rate, divide
from spectre.gateway.tools.terminal import ToolError, log

TOLERANCE = 0.1
REPLAY_SECONDS = 120
FORECAST_SECONDS = 60


class ShadowGateway(sides.Gateway):
    async def warm_up(self) -> None:
        await super().warm_up()  # a drafting gateway has judged that answer too
        await self.replayed(1)

    async def replayed(self, answers: int) -> dict[str, Any]:
        return await self.until(lambda pair: pair["answers"] >= answers, REPLAY_SECONDS)

    async def speculation(self) -> dict[str, Any]:
        return (await self.models())["target"]["shadow"][0]


async def measure(args: argparse.Namespace, engines: rig.Rig) -> None:
    short = [p for p in rig.load_prompts(args) if len(json.dumps(p.messages)) < 1000]
    chosen = prompts.choose(short, None)[: args.count]

    async def ask(gateway: sides.Gateway, prompt: prompts.Prompt) -> stream.Answer:
        body = rig.body(prompt.messages, args.max_tokens)
        return await stream.ask(engines.session, gateway.endpoint, body)

    with sides.Servers(engines, args.set) as servers:
        (tail,) = await servers.tails(sides.TAILS[args.tail])
        log("Shadow mode")
        shadow = await servers.gateway(tail, {"shadow": "100%"}, kind=ShadowGateway)
        plain = [await ask(shadow, prompt) for prompt in chosen]
        await shadow.replayed(1 + len(chosen))
        pair = await shadow.until(lambda pair: pair["predicted_speed_up"], FORECAST_SECONDS)
        shadow.stop()

        real = {}
        for mode in args.modes:
            log(f"Real drafts, mode {mode}")
            gateway = await servers.gateway(tail, {"mode": mode})
            answers = [await ask(gateway, prompt) for prompt in chosen]
            real[mode] = {
                "acceptance": (await gateway.speculation())["estimates"]["acceptance"],
                "speed_up": divide(decode_rate(answers), decode_rate(plain)),
            }
            gateway.stop()

    title = f"{engines.state.target} with {args.tail}: {pair['tokens']} tokens"
    results.head(title, ["", "acceptance", "shadow's error", "speed-up"])
    predicted = f"{pair['predicted_speed_up']:.2f}x, simulated"
    results.row(["shadow, live", f"{pair['acceptance']:.3f}", "", predicted])
    errors = {mode: pair["acceptance"] / each["acceptance"] - 1 for mode, each in real.items()}
    for mode, each in real.items():
        figures = f"{each['acceptance']:.3f}", f"{errors[mode]:+.1%}", f"{each['speed_up']:.2f}x"
        results.row([f"real drafts, {mode}", *figures])
    results.save(args.json, "shadow", {"live": pair, "real": real})
    if missed := [mode for mode, error in errors.items() if abs(error) > TOLERANCE]:
        raise ToolError(f"shadow mode is over {TOLERANCE:.0%} off in mode {' and '.join(missed)}")


if __name__ == "__main__":
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=48)
    parser.add_argument("--tail", choices=sides.TAILS, default="llama.cpp")
    parser.add_argument("--count", type=int, default=4, help="prompts; default: 4")
    parser.add_argument("--modes", nargs="+", default=["auto"], help="default: auto")
    rig.run(parser.parse_args(), measure)
