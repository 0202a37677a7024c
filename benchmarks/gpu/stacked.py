"""The plugin on top of an EAGLE3 head, against stock SGLang with the same head."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.gpu import client, draft_kinds, exactness, host, link, model, speed
from benchmarks.gpu.client import Answer
from benchmarks.gpu.servers import Pair
from benchmarks.gpu.sglang_pair import start_pair
from benchmarks.harness import results

SPEED_COLUMNS = ["Batch", "Side", "Tokens/s", "Over stock", "Step, ms", "Acceptance length"]
STOCK, UNTAGGED, DRAFTED = "stock", "plugin, untagged", "plugin, long right drafts"


async def measure(pair: Pair, batches: Iterable[int]) -> bool:
    """Prints a table. True if every answer was the known one."""
    warm_ups, rounds = (2, 5) if host.on_gpu() else (1, 2)
    print(f"\nMedians of {rounds} interleaved rounds, with the least and the most.")
    print(
        "The drafts cost nothing and are all right, so their row is the most that any can give.\n"
    )
    results.head(None, SPEED_COLUMNS)
    sides, wrong = [STOCK, UNTAGGED, DRAFTED], set()
    for batch in batches:
        prompt_tokens, tokens = speed.lengths(batch)
        prompts = model.prompts(pair.shape, [prompt_tokens] * batch, tokens, by_context=False)
        known = [model.known_answer(prompt, tokens) for prompt in prompts]
        timed: dict[str, list[list[Answer]]] = defaultdict(list)
        for number in range(warm_ups + rounds):  # the warm-ups also fill the prefix caches
            first = number % len(sides)
            for side in sides[first:] + sides[:first]:
                answers = await _round(pair, side, prompts, known)
                if [answer.tokens for answer in answers] != known:
                    wrong.add(f"{side}, at batch {batch}")
                if number >= warm_ups:
                    timed[side].append(answers)
        for side in sides:
            results.row([batch, side, *_cells(timed[side], timed[STOCK], batch)])
    if wrong:
        print(f"\n**Wrong answers from: {'; '.join(sorted(wrong))}.**")
    return not wrong


async def _round(
    pair: Pair, side: str, prompts: list[list[int]], known: list[list[int]]
) -> list[Answer]:
    url = pair.urls["stock" if side == STOCK else "plugin"]
    if side != DRAFTED:
        return await pair.client.generate_all(url, prompts, len(known[0]))
    async with link.linked(pair.client, url, "right") as drafter:
        return await asyncio.gather(*map(drafter.generate, prompts, known))


def _cells(rounds: list[list[Answer]], stock: list[list[Answer]], batch: int) -> list[str]:
    rates, bases = ([client.rate(answers) for answers in side] for side in (rounds, stock))
    lengths = [
        sum(len(answer.tokens) - 1 for answer in answers) / sum(answer.steps for answer in answers)
        for answers in rounds
    ]
    ratios = [own / base for own, base in zip(rates, bases, strict=True) if base]
    steps = [1000 * length / rate for length, rate in zip(lengths, rates, strict=True) if rate]
    return [
        results.spread([batch * rate for rate in rates]),
        "-" if rounds is stock else results.spread(ratios, 3, "x"),
        results.spread(steps, 2),
        results.spread(lengths, 2),
    ]


async def run(what: str, logs: Path) -> bool:
    """`what` is exactness or speed."""
    if what == "exactness":
        kv_tokens, requests = exactness.KV_TOKENS, exactness.STREAMS
    else:
        kv_tokens = max(speed.kv_tokens(batch, speed.lengths(batch)) for batch in speed.LENGTHS)
        requests = max(speed.LENGTHS)
    async with start_pair("bfloat16", kv_tokens, logs, head_requests=requests) as pair:
        pair.describe()
        if what == "exactness":
            return await draft_kinds.check(pair)
        return await measure(pair, speed.LENGTHS)
