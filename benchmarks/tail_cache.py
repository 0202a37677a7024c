"""Context tokens that a tail computes for each draft call, by kind of model and by route.

    python -m benchmarks.tail_cache

They are the engine's own counts, which depend on its cache and not on the weights or the machine,
so the models are tiny. docs/benchmarks.md has the method and the results.
"""

import asyncio
import random
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp

from benchmarks.harness import results
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines import sglang
from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.http import Api
from spectre.gateway.speculation.drafts import DraftRequest
from tests.engine.miniature import families, models
from tests.engine.servers import Engine

PROMPTS = (700, 1000, 1300)  # tokens
ANSWER = 256
DRAFT = 4
ACCEPTANCE = 0.76  # of each draft token
# Under the overlap scheduler a recurrent model gets the cache that is a GPU's default.
ENVIRONMENT = {"SPECTRE_DRAFTER": "1", "SPECTRE_CPU_OVERLAP": "1"}
TAILS = {
    "full attention (Qwen3-MoE)": "qwen3-moe",
    "sliding-window pool (gpt-oss)": "gpt-oss",
    "recurrent state (Qwen3-Next)": "qwen3-next",
}


async def computed_tokens(drafter: Drafter, prompt_length: int) -> list[int]:
    """For each call after the prompt's. The context grows by the accepted tokens and one more."""
    rng = random.Random(prompt_length)
    drafter.open(0, [rng.randrange(256) for _ in range(prompt_length)], None)
    answer: list[int] = []
    counts = []
    while len(answer) < ANSWER:
        (guess,) = await drafter.draft([DraftRequest.of(0, tuple(answer), DRAFT)])
        assert len(guess.tokens) == DRAFT, "a draft was cut short"
        counts.append(guess.usage.prompt - guess.usage.cached)
        accepted = next((i for i in range(DRAFT) if rng.random() > ACCEPTANCE), DRAFT)
        other = guess.tokens[min(accepted, DRAFT - 1)] ^ 1
        answer += [*guess.tokens[:accepted], other]
    drafter.close(0)
    return counts[1:]


async def measure(name: str, url: str) -> None:
    async with aiohttp.ClientSession() as session:
        found = (await sglang.probe(Api(session, Endpoint(url)), "")).facts
        for plugin in sorted({False, found.plugin}):
            # A random model also drafts the ids that pad its vocabulary.
            facts = replace(found, plugin=plugin, vocab_size=models.VOCAB_SIZE)
            drafter = sglang.SglangEngine(Api(session, Endpoint(url)), facts).drafter()
            counts = []
            for length in PROMPTS:
                counts += await computed_tokens(drafter, length)
            route, mean = "plugin" if plugin else "stock", f"{statistics.mean(counts):.1f}"
            median = statistics.median_low(counts)
            results.row([name, route, len(counts), mean, median, max(counts)])


def main() -> None:
    results.head(None, ["Tail", "Route", "Calls", "Tokens computed, mean", "Median", "Most"])
    for name, family in TAILS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = families.save(family, Path(folder) / "model")
            with Engine(model, log=Path(folder) / "log", env=ENVIRONMENT) as engine:
                asyncio.run(measure(name, engine.wait().url))


if __name__ == "__main__":
    main()
