"""Time the methods that need no model, and the event loop's worst lag while they run.

Run `python -m benchmarks.shortening`. The prompts are made up: words in Zipf's proportions, as
one long message that ends in a question, and as a conversation of short messages.
"""

import argparse
import asyncio
import statistics
import time
from array import array
from collections.abc import Awaitable, Sequence

import numpy as np
import uvloop

from spectre.compression.shorten import Lexicon, shorten
from spectre.gateway.config.schema import Compression
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.vocabulary.base import Vocabulary

START, END, NEWLINE, STOP, ASK, USER, ASSISTANT, FIRST_WORD = range(8)
MARKS = [b"<|im_start|>", b"<|im_end|>", b"\n", b".", b"?", b"user", b"assistant"]
PIECES = MARKS + [b" w%d" % n for n in range(150_000)]
SHAPES = {"document": None, "conversation": 100}  # tokens in a message
TICK = 0.001


def make_prompt(length: int, message: int | None) -> Sequence[int]:
    rng = np.random.default_rng(0)
    ids = FIRST_WORD - 1 + (150_000 ** rng.random(length)).astype(np.int64)
    ids[rng.random(length) < 1 / 22] = STOP
    for turn, at in enumerate(range(0, length - 100, message or length)):
        ids[at : at + 5] = END, NEWLINE, START, (USER, ASSISTANT)[turn % 2], NEWLINE
    ids[-6:] = ASK, END, NEWLINE, START, ASSISTANT, NEWLINE
    return array("q", ids.tobytes())


async def worst_lag(work: Awaitable[object]) -> float:
    """The most by which a timer of one millisecond is late until the work is done."""
    task, worst = asyncio.ensure_future(work), 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(TICK)
        worst = max(worst, time.perf_counter() - start - TICK)
    await task
    return worst


def spread(seconds: list[float]) -> str:
    low, middle, high = (1e3 * f(seconds) for f in (min, statistics.median, max))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


async def unused(*_: object) -> None:
    raise NotImplementedError("compression neither tokenizes nor renders")


async def main(lengths: list[int], keep: float, rounds: int) -> None:
    vocabulary = Vocabulary(PIECES, frozenset((START, END)), tokenize=unused, render=unused)
    lexicon = Lexicon(PIECES, vocabulary.special)

    async def through(compressor: Compressor, prompt: Sequence[int]) -> None:
        async for _ in compressor.versions(prompt, int(len(prompt) * keep), vocabulary, None):
            pass

    idle = [await worst_lag(asyncio.sleep(0.05)) for _ in range(rounds)]
    print(f"Milliseconds: median (least to most) of {rounds}. An idle loop lags {spread(idle)}.\n")
    print("| Method | Prompt | Tokens | Time | CPU time | Loop's worst lag |\n" + "|---" * 6 + "|")
    firsts = []
    for method in ("head_tail", "query"):
        compressor = Compressor(Compression(method))
        firsts.append(await worst_lag(through(compressor, make_prompt(1000, None))))
        for shape, message in SHAPES.items():
            for length in lengths:
                prompt, walls, cpus = make_prompt(length, message), [], []
                for _ in range(rounds):
                    wall, cpu = time.perf_counter(), time.thread_time()
                    shorten(prompt, int(length * keep), lexicon, method)
                    walls.append(time.perf_counter() - wall)
                    cpus.append(time.thread_time() - cpu)
                lags = [await worst_lag(through(compressor, prompt)) for _ in range(rounds)]
                cells = (method, shape, f"{length:,}", *map(spread, (walls, cpus, lags)))
                print(f"| {' | '.join(cells)} |", flush=True)
        await compressor.close()
    print(f"\nWorst lag while the first prompt's vocabulary is indexed: {spread(firsts)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128_000, 1_280_000])
    parser.add_argument("--keep", type=float, default=0.1, help="the share that is kept")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if min(arguments.tokens) < 1000 or arguments.rounds < 1 or not 0 < arguments.keep < 1:
        parser.error("it takes 1,000 tokens or more, a round or more, and a share below 1")
    uvloop.run(main(arguments.tokens, arguments.keep, arguments.rounds))
