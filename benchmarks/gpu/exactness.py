"""The plugin's answers, judged token by token by the stock engine.

Rounding can turn a near tie, after which two right answers differ. So the stock engine reads each
answer in one prefill, and every token has to be its own choice, or within rounding of that.
"""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gpu import host, model
from benchmarks.gpu.client import Answer
from benchmarks.gpu.servers import Pair
from benchmarks.gpu.sglang_pair import start_pair
from benchmarks.gpu.tail import Tail
from benchmarks.harness import results
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.bench import counters

KV_TOKENS = 32_768
STREAMS = 48
DRAFTS_RIGHT = 0.85
# A turned tie is off by about twice the error of a logprob. The rest is for chance.
LIMIT_OVER_NOISE = 4
LEAST_LIMIT = 1e-3
# Each takes its own path through the sampler. All leave the greedy answer, which repeats no token.
SETTINGS: tuple[dict[str, Any], ...] = (
    {"logprobs": True},
    {"temperature": 1, "top_p": 0.01},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.2},
)
COLUMNS = ["Requests", "Tokens", "Equal to stock", "Drafts accepted", "Largest error", "Verdict"]


class Judge:
    def __init__(self, pair: Pair) -> None:
        self._client, self._url = pair.client, pair.urls["stock"]

    async def error(self, prompts: Sequence[list[int]], answers: Sequence[Answer]) -> float:
        """The most by which a token's logprob is under the best, or differs from the reported."""
        errors = []
        for prompt, answer in zip(prompts, answers, strict=True):
            scores = await self._client.score(self._url, prompt, answer.tokens)
            errors += [best - own for own, best in scores]
            if answer.logprobs:
                pairs = zip(scores, answer.logprobs, strict=True)
                errors += [abs(own - reported) for (own, _), reported in pairs]
        return math.inf if any(map(math.isnan, errors)) else max(errors)


async def calibrate(pair: Pair) -> tuple[Judge, list[list[int]], list[Answer], float]:
    """The judge, the prompts, stock's answers, and the largest error that passes."""
    count, tokens, longest = (STREAMS, 96, 900) if host.on_gpu() else (6, 32, 100)
    lengths = [16 + index * (longest - 16) // (count - 1) for index in range(count)]
    prompts = model.prompts(pair.shape, lengths, tokens, by_context=True)
    judge = Judge(pair)
    stock = await pair.client.generate_all(pair.urls["stock"], prompts, tokens, logprobs=True)
    noise = await judge.error(prompts, stock)
    limit = max(LIMIT_OVER_NOISE * noise, LEAST_LIMIT)
    print(f"\nStock's decode steps and its prefill differ by up to {noise:.2g} in a logprob.")
    print(f"So an error above {limit:.2g} fails.\n")
    return judge, prompts, stock, limit


async def check(pair: Pair) -> bool:
    """Prints a table. True if all answers pass, and all corrupted ones fail."""
    judge, prompts, stock, limit = await calibrate(pair)
    session, count, tokens = pair.session, len(prompts), len(stock[0].tokens)
    results.head(None, COLUMNS)

    tail = Tail(model.tokenizer(pair.shape))
    tail.script(prompts, [answer.tokens for answer in stock], DRAFTS_RIGHT, seed=0)
    untagged = pair.urls["plugin"]
    ordinary, parallel = [await pair.gateway(tail, mode) for mode in ("ordinary", "parallel")]
    cases = {
        "untagged": (count, [untagged], [{}]),
        "ordinary mode": (count, [ordinary], [{}]),
        "parallel mode": (count, [parallel], [{}]),
        "ordinary mode, one stream": (1, [ordinary], [{}]),
        "logprobs, top-p and penalties, some untagged": (count, [ordinary, untagged], SETTINGS),
    }
    verdicts = []
    for name, (streams, urls, settings) in cases.items():
        growth: counters.Counters = {}
        before = await counters.read(session, Endpoint(urls[0]))
        requests = zip(prompts[:streams], itertools.cycle(urls), itertools.cycle(settings))
        answers = await asyncio.gather(
            *(pair.client.generate(url, prompt, tokens, **own) for prompt, url, own in requests)
        )
        counters.add_growth(growth, before, await counters.read(session, Endpoint(urls[0])))
        offered = counters.total(growth, "draft_tokens_offered")
        accepted = counters.total(growth, "draft_tokens_accepted")
        error = await judge.error(prompts[:streams], answers)
        # Parallel mode never waits, and a tiny model may finish before a draft has come.
        needs_drafts = urls[0] == ordinary or (urls[0] == parallel and host.on_gpu())
        if error > limit:
            verdicts.append("**wrong**")
        elif needs_drafts and not 0 < accepted < offered:
            verdicts.append("**drafts were not both accepted and rejected**")
        else:
            verdicts.append("right")
        equal = sum(a.tokens == b.tokens for a, b in zip(answers, stock, strict=False))
        cells = [streams * tokens, f"{equal} of {streams}", f"{accepted:.0f} of {offered:.0f}"]
        results.row([name, *cells, f"{error:.2g}", verdicts[-1]])

    verdicts += await controls(judge, prompts, stock, limit, len(COLUMNS))
    return conclude(pair, verdicts)


async def controls(
    judge: Judge, prompts: list[list[int]], stock: list[Answer], limit: float, columns: int
) -> list[str]:
    """Prints a row for each kind of corrupted answer, and returns their verdicts."""
    verdicts = []
    for name, (read, answers) in _corruptions(prompts, stock).items():
        error = await judge.error(read, answers)
        verdicts.append("caught" if error > limit else "**not caught**")
        cells = [sum(len(answer.tokens) for answer in answers), *["-"] * (columns - 4)]
        results.row([f"control: {name}", *cells, f"{error:.2g}", verdicts[-1]])
    return verdicts


def conclude(pair: Pair, verdicts: list[str]) -> bool:
    if not pair.alike():
        print("\n**The plugin's engine does not have stock's settings.**")
    return pair.alike() and set(verdicts) <= {"right", "caught"}


def _corruptions(
    prompts: list[list[int]], answers: list[Answer]
) -> dict[str, tuple[list[list[int]], list[Answer]]]:
    """What a step would give if it read the device too early, or attended to the wrong tokens."""
    bare = [replace(answer, logprobs=[]) for answer in answers]
    *start, stale, _ = bare[0].tokens
    others = prompts[1:] + prompts[:1]
    swapped = [[*other[:-1], prompt[-1]] for other, prompt in zip(others, prompts, strict=True)]
    return {
        "one token is 0": (prompts[:1], [replace(bare[0], tokens=[*start, stale, 0])]),
        "one token is stale": (prompts[:1], [replace(bare[0], tokens=[*start, stale, stale])]),
        "another request's context": (swapped, bare),
    }


async def run(dtype: str, logs: Path) -> bool:
    async with start_pair(dtype, KV_TOKENS, logs) as pair:
        pair.describe()
        return await check(pair)
