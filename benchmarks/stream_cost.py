"""The CPU time that a real SGLang spends on each streamed token, at 128 streams.

    python -m benchmarks.stream_cost [--against CHECKOUT]

Each stream is a chat completion on a tiny model. "Untagged" is plain decoding, as on a stock
engine; "drafted" has right drafts of 3 tokens. CHECKOUT is another release, which takes turns with
this one. The scheduler's time includes the model's, so compare it only between sides.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.harness import results
from benchmarks.harness.servers import free_port
from benchmarks.step_overhead import Drafter
from tests.engine.forked import CPU_ENVIRONMENT
from tests.engine.miniature import models
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN, Server

STREAMS, TOKENS, DRAFT = 128, 200, 3
PROCESSES = "HTTP", "detokenizer", "scheduler"
BODY = {
    "model": "model",
    "messages": [{"role": "user", "content": "Go on."}],
    "temperature": 0,
    "max_tokens": TOKENS,
    "logit_bias": {str(token): 100 for token in range(64, 90)},  # letters, so each token has text
    "stream": True,
}


def start(checkout: Path, model: Path, folder: Path) -> Server:
    (folder / "spectre").mkdir(parents=True)
    for package in ("gateway", "compression", "engine_patches"):
        (folder / "spectre" / package).symlink_to(checkout.resolve() / package)
    port = free_port()
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model, *PLUGIN]
    command += ["--device", "cpu", "--dtype", "float32", "--port", port, "--context-length", 512]
    command += ["--max-total-tokens", 65536, "--max-running-requests", STREAMS, "--sleep-on-idle"]
    return Server(command, port, folder / "log", CPU_ENVIRONMENT | {"PYTHONPATH": str(folder)})


def cpu_seconds(engine: Server) -> list[float]:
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


async def measure(engines: dict[str, Server], rounds: int) -> dict:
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
                    streams = (stream(drafter, case == "drafted") for _ in range(STREAMS))
                    events = sum(await asyncio.gather(*streams))
                    spent = zip(before, cpu_seconds(engine), strict=True)
                    await drafter.all_closed()
                tokens = STREAMS * TOKENS
                row = [1e6 * (end - begin) / tokens for begin, end in spent]
                figures.setdefault((case, side), []).append([*row, events / tokens])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sides = {"this checkout": Path(__file__).parents[1]}
    if args.against:
        sides["the other"] = args.against
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        model = models.save_llama(Path(name)) / "model"
        engines = {
            side: stack.enter_context(start(checkout, model, Path(name, str(index))))
            for index, (side, checkout) in enumerate(sides.items())
        }
        figures = asyncio.run(measure({s: e.wait() for s, e in engines.items()}, args.rounds))
    title = "CPU microseconds a token: the median round"
    results.head(title, ["Case", "Side", *PROCESSES, "Events a token"])
    for names, rounds in figures.items():
        *times, events = map(statistics.median, zip(*rounds, strict=True))
        results.row([*names, *(f"{each:.0f}" for each in times), f"{events:.2f}"])


if __name__ == "__main__":
    main()
