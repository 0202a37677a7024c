"""Step times and throughput at one batch size: stock, the plugin, and the plugin with drafts."""

import statistics
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

from benchmarks.gpu import client, host, model
from benchmarks.gpu.servers import Pair
from benchmarks.gpu.sglang_pair import start_pair
from benchmarks.gpu.tail import Tail
from benchmarks.harness import results
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.formatting import format_number, format_percent

ACCEPTANCE = 0.76
CALL_MS = (1.5, 1.2)  # assumed for a small model on a GPU of its own: a call, and each token
# Tokens of each prompt and answer, by batch. At 128, two KV pools fill what an 80 GB card has left.
LENGTHS = {1: (1024, 512), 32: (1024, 512), 128: (256, 320)}
REHEARSAL_LENGTHS = (16, 25)
RESERVED_TOKENS = 32  # of KV for each request, beyond its text
COLUMNS = ["Side", "Tokens/s", "Over stock", "Step, ms", "Wait, ms", "Guesses right"]
COLUMNS += ["Acceptance rate", "Acceptance length"]
TIMED = {"Tokens/s", "Over stock", "Step, ms", "Wait, ms"}


@dataclass
class Side:
    name: str
    url: str
    tail: Tail | None = None
    rates: list[float] = field(default_factory=list)  # of a stream, in tokens/s, for each round
    lengths: list[float] = field(default_factory=list)  # acceptance lengths, likewise
    right: list[bool] = field(default_factory=list)  # for each of the tail's guesses
    growth: counters.Counters = field(default_factory=dict)


async def measure(pair: Pair, batch: int) -> bool:
    """Prints a table. True if every answer was the known one."""
    prompt_tokens, tokens = lengths(batch)
    warm_ups, rounds = (2, 5) if host.on_gpu() else (1, 2)
    prompts = model.prompts(pair.shape, [prompt_tokens] * batch, tokens, by_context=False)
    sides = [Side("stock", pair.urls["stock"]), Side("plugin, untagged", pair.urls["plugin"])]
    mode = "ordinary" if pair.interpreted else "auto"  # which goes by times
    for name, call_ms in (("no delay", (0, 0)), ("{} ms + {} a token".format(*CALL_MS), CALL_MS)):
        tail = Tail(model.tokenizer(pair.shape), call_ms)
        sides.append(Side(f"drafts, tail with {name}", await pair.gateway(tail, mode), tail))

    wrong = set()
    for number in range(warm_ups + rounds):  # the warm-ups also fill the prefix caches
        if number == warm_ups:
            sides = [Side(side.name, side.url, side.tail) for side in sides]
        first = number % len(sides)
        for side in sides[first:] + sides[:first]:
            if not await _round(pair, side, prompts, tokens, number):
                wrong.add(side.name)

    print(f"\nBatch {batch}, prompts of {prompt_tokens} tokens and answers of {tokens}.")
    print(f"Medians of {rounds} interleaved rounds, with the least and the most.\n")
    if pair.interpreted:
        print("No times: the kernels ran in Triton's interpreter, where they mean nothing.\n")
    shown = [not (pair.interpreted and column in TIMED) for column in COLUMNS]
    results.head(None, list(compress(COLUMNS, shown)))
    for side in sides:
        results.row(compress(_cells(side, sides[0], batch), shown))
    if wrong:
        print(f"\n**Wrong answers from: {'; '.join(sorted(wrong))}.**")
    return not wrong


async def _round(pair: Pair, side: Side, prompts: list[list[int]], tokens: int, seed: int) -> bool:
    known = [model.known_answer(prompt, tokens) for prompt in prompts]
    session, gateway = pair.session, Endpoint(side.url)
    if side.tail:
        guesses = side.tail.script(prompts, known, ACCEPTANCE, seed)
        before = await counters.read(session, gateway)
    answers = await pair.client.generate_all(side.url, prompts, tokens)
    side.rates.append(client.rate(answers))
    growth: counters.Counters = {}
    if side.tail:
        after = await counters.read(session, gateway)
        counters.add_growth(growth, before, after)
        counters.add_growth(side.growth, before, after)
        for guessed, answer in zip(guesses, answers, strict=True):
            side.right += [a == b for a, b in zip(guessed, answer.tokens, strict=True)]
    profile = counters.profile(growth)
    side.lengths.append(profile.tokens_per_step if profile else 1.0)
    return [answer.tokens for answer in answers] == known


def _cells(side: Side, stock: Side, batch: int) -> list[str]:
    profile = counters.profile(side.growth)
    steps = [length / rate for length, rate in zip(side.lengths, side.rates, strict=True) if rate]
    ratios = [own / base for own, base in zip(side.rates, stock.rates, strict=True) if base]
    return [
        side.name,
        results.spread([batch * rate for rate in side.rates]),
        "-" if side is stock else results.spread(ratios, 3, "x"),
        results.spread([1000 * seconds for seconds in steps], 2),
        format_number(profile and 1000 * profile.wait_seconds),
        format_percent(statistics.fmean(side.right) if side.right else None),
        format_percent(profile and profile.accepted_share),
        results.spread(side.lengths, 2),
    ]


def lengths(batch: int) -> tuple[int, int]:
    return LENGTHS[batch] if host.on_gpu() else REHEARSAL_LENGTHS


def kv_tokens(batch: int, each: tuple[int, int]) -> int:
    """Enough that no request waits or is retracted."""
    return 4096 + batch * (sum(each) + RESERVED_TOKENS)


async def run(batch: int, logs: Path) -> bool:
    async with start_pair("bfloat16", kv_tokens(batch, lengths(batch)), logs) as pair:
        pair.describe()
        return await measure(pair, batch)
