"""The CPU time that a real SGLang spends on each streamed token, at 128 streams.

    python -m benchmarks.stream_cost [--against CHECKOUT]

Each stream is a chat completion on a tiny model. "Untagged" is plain decoding, as on a stock
engine; "drafted" has right drafts of 3 tokens. CHECKOUT is another release, which takes turns with
this one. The scheduler's time includes the model's, so compare it only between sides.
"""

import asyncio
import statistics

import psutil

from benchmarks.harness import results, tiny_engines
from benchmarks.harness.servers import LocalServer
from benchmarks.harness.tiny_engines import BATCH, Drafter
from tests.engine.scripted import Scripted

TOKENS, DRAFT = 200, 3
PROCESSES = "HTTP", "detokenizer", "scheduler"
BODY = {
    "model": "model",
    "messages": [{"role": "user", "content": "Go on."}],
    "temperature": 0,
    "max_tokens": TOKENS,
    "logit_bias": {str(token): 100 for token in range(64, 90)},  # letters, so each token has text
    "stream": True,
}


def cpu_seconds(engine: LocalServer) -> list[float]:
    http = psutil.Process(engine.process.pid)
    children = [
        next(child for child in http.children() if name in " ".join(child.cmdline()))
        for name in PROCESSES[1:]
    ]
    return [sum(process.cpu_times()[:2]) for process in (http, *children)]


async def stream(drafter: Scripted, tagged: bool) -> int:
    """Returns the number of events."""
    headers = drafter.headers("r") if tagged else None
    async with drafter.http.post("/v1/chat/completions", json=BODY, headers=headers) as response:
        response.raise_for_status()
        return (await response.read()).count(b"data: ")


async def measure(engines: dict[str, LocalServer], rounds: int) -> dict:
    """By case and side, each round's microseconds a token in each process, and events a token."""
    async with Scripted(next(iter(engines.values())).url, "silent") as recorder:
        await stream(recorder, tagged=True)
        await recorder.all_closed()
    figures: dict = {}
    for _ in range(rounds):
        for case in ("untagged", "drafted"):
            for side, engine in engines.items():
                async with Drafter(engine.url, recorder.answers, DRAFT, 1.0) as drafter:
                    before = cpu_seconds(engine)
                    streams = (stream(drafter, case == "drafted") for _ in range(BATCH))
                    events = sum(await asyncio.gather(*streams))
                    spent = zip(before, cpu_seconds(engine), strict=True)
                    await drafter.all_closed()
                tokens = BATCH * TOKENS
                row = [1e6 * (end - begin) / tokens for begin, end in spent]
                figures.setdefault((case, side), []).append([*row, events / tokens])
    return figures


def main() -> None:
    args = tiny_engines.arguments(__doc__, rounds=3)
    with tiny_engines.start(args.against, "--sleep-on-idle") as engines:
        figures = asyncio.run(measure(engines, args.rounds))
    title = "CPU microseconds a token: the median round"
    results.head(title, ["Case", "Side", *PROCESSES, "Events a token"])
    for names, rounds in figures.items():
        *times, events = map(statistics.median, zip(*rounds, strict=True))
        results.row([*names, *(f"{each:.0f}" for each in times), f"{events:.2f}"])


if __name__ == "__main__":
    main()
