"""The time per draft token: SGLang's stock route against the drafter plugin, on one engine.

    python -m benchmarks.drafter_plugin

The engine has one core. The sides take turns call by call, on equal contexts with their own KV.
docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from array import array
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from benchmarks.harness import results
from spectre.engine_patches.draft_protocol import common_length
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import sglang, sglang_plugin
from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.http import DRAFT_TIMEOUT, Api
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.tools.bench.prompts import load as load_prompts
from tests.engine.servers import SMALL, Engine

ROOT = Path(__file__).parent.parent
ANSWER = 80  # tokens
LONG = 1000  # tokens of context
LONG_QUESTIONS = ("Summarize this text.", "What may I do, and what must I do?")
COLUMNS = ["Context", "Calls", "Stock, ms a token", "Plugin", "Ratio (95%)", "Equal drafts"]


@dataclass
class Pair:
    tokens: int
    stock: float  # seconds
    plugin: float
    equal: bool


class Bench:
    def __init__(self, session: aiohttp.ClientSession, url: str, engine: sglang.SglangEngine):
        self.session, self.endpoint, self.engine = session, Endpoint(url), engine
        stock = replace(engine.facts, plugin=False)
        self.sides: list[Drafter] = [
            sglang.SglangEngine(Api(session, self.endpoint), stock).drafter(),
            engine.drafter(),
        ]
        self.random = random.Random(0)

    async def prompt(self, text: str) -> list[int]:
        rendered = await self.engine.render([{"role": "user", "content": text}])
        return await self.engine.tokenize(rendered or text)

    async def answer(self, prompt: list[int]) -> list[int]:
        """Stands for a target's: sampled, so that greedy drafts are often wrong."""
        sampling = {"temperature": 0.8, "max_new_tokens": ANSWER}
        body = {"input_ids": prompt, "sampling_params": sampling}
        reply = await Api(self.session, self.endpoint).fetch("/generate", body, dict, DRAFT_TIMEOUT)
        return list(reply["output_ids"])

    async def replay(self, prompt: list[int], answer: list[int], least: int = 1) -> list[Pair]:
        """As in ordinary mode: the answer grows by the accepted tokens and one more."""
        for side in self.sides:
            side.open(0, prompt, None)
            await side.draft([DraftRequest.of(0, (), 1)])  # the prefill is not timed
        pairs, position = [], 1
        while position < len(answer):
            request = DraftRequest.of(0, answer[:position], self.random.randint(3, 5))
            seconds, drafts = {}, {}
            for index in self.random.sample(range(2), 2):
                started = time.perf_counter()
                (guess,) = await self.sides[index].draft([request])
                seconds[index], drafts[index] = time.perf_counter() - started, guess.tokens
                assert len(guess.tokens) == request.count, "a draft was cut short"
            pairs.append(Pair(request.count, seconds[0], seconds[1], drafts[0] == drafts[1]))
            accepted = common_length(array("q", drafts[0]), array("q", answer[position:]))
            position += max(accepted + 1, self.random.randint(1, least))
        for side in self.sides:
            side.close(0)
        return pairs


def ratio(pairs: list[Pair]) -> float:
    return sum(pair.plugin for pair in pairs) / sum(pair.stock for pair in pairs)


def show(name: str, pairs: list[Pair]) -> None:
    draws = random.Random(0)
    ratios = sorted(ratio(draws.choices(pairs, k=len(pairs))) for _ in range(1000))
    tokens = sum(pair.tokens for pair in pairs)
    stock = 1000 * sum(pair.stock for pair in pairs) / tokens
    spread = f"{ratio(pairs):.2f} ({ratios[25]:.2f} to {ratios[-26]:.2f})"
    equal = sum(pair.equal for pair in pairs)
    results.row([name, len(pairs), f"{stock:.1f}", f"{stock * ratio(pairs):.1f}", spread, equal])


async def measure(url: str) -> None:
    async with aiohttp.ClientSession() as session:
        if not await sglang_plugin.detect(Api(session, Endpoint(url))):
            raise SystemExit(f"{url} has no drafter plugin: start it with SPECTRE_DRAFTER=1")
        engine = await sglang.probe(Api(session, Endpoint(url)), "")
        bench = Bench(session, url, engine)
        short = [await bench.prompt(p.messages[0]["content"]) for p in load_prompts(None)[::2]]
        words = " ".join((ROOT / "LICENSE").read_text().split())
        (text,) = await bench.engine.detokenize([(await bench.engine.tokenize(words))[: LONG - 40]])
        long = [await bench.prompt(f"{text}\n\n{question}") for question in LONG_QUESTIONS]
        await bench.replay(short[0][:20], short[0][20:30])  # warms both routes up

        results.head(None, COLUMNS)
        for name, prompts in (("about 100", short), ("about 1,000", long)):
            pairs = []
            for prompt in prompts:
                pairs += await bench.replay(prompt, await bench.answer(prompt))
            show(f"{name} tokens, answers", pairs)
            noise = [bench.random.randrange(bench.engine.facts.vocab_size) for _ in range(90)]
            show(f"{name} tokens, random ids", await bench.replay(prompts[0], noise, least=5))
        await asyncio.sleep(2 * sglang_plugin.CLOSE_DELAY)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cores = sorted(os.sched_getaffinity(0))
    flags = "--dtype", "bfloat16", "--random-seed", 0
    with tempfile.TemporaryDirectory() as folder:
        os.sched_setaffinity(0, {cores[-1]})  # which the engine inherits
        with Engine(SMALL, *flags, log=Path(folder, "log"), env={"SPECTRE_DRAFTER": "1"}) as engine:
            os.sched_setaffinity(0, {cores[0]})
            asyncio.run(measure(engine.wait().url))


if __name__ == "__main__":
    main()
