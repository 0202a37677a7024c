"""CPU time of a warm draft call on one core of llama.cpp, by context and by server flags."""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path

import aiohttp
import psutil

from benchmarks.ports import free_port
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.probe import probe
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.tools.demo.gguf import convert
from spectre.gateway.tools.demo.llama_cpp import find_server
from tests.engine.servers import SMALL, Server, snapshot

CALLS, ROUNDS, COUNT = 4, 5, 4  # CPU time is counted in ticks, so a round times several calls
TEXT = Path(__file__).parents[1] / "docs" / "speculation.md"


class Llama(Server):
    ready_path = "/health"

    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])


async def measure(server: Llama, context: int) -> tuple[float, float]:
    """Seconds to read the context, and for one call after it."""
    async with aiohttp.ClientSession() as session:
        engine = await probe(session, Endpoint(server.url))
        ids, drafter = await engine.tokenize(TEXT.read_text() * 20), engine.drafter()
        start = server.cpu_seconds()
        for end in (*range(128, context, 128), context):
            drafter.open(0, ids[:end], None)
            await drafter.draft([DraftRequest(0, (), 1)])
        reading, rounds = server.cpu_seconds() - start, []
        for first in range(context + 1, context + 1 + ROUNDS * CALLS, CALLS):
            start = server.cpu_seconds()
            for end in range(first, first + CALLS):
                await drafter.draft([DraftRequest(0, ids[context:end], COUNT)])
            rounds.append((server.cpu_seconds() - start) / CALLS)
    return reading, statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[100, 3000])
    contexts = parser.parse_args().contexts
    common = [find_server(), "--model", convert(Path(snapshot(SMALL))), "--threads", 1]
    common += ["--parallel", 4, "--ctx-size", 4 * (max(contexts) + 256), "--no-cache-idle-slots"]
    print("| `--flash-attn` | Context | Reading it | A call |\n|---|---|---|---|")
    for attention in ("on", "off"):
        port = free_port()
        command = [*common, "--flash-attn", attention, "--port", port]
        with tempfile.NamedTemporaryFile() as log, Llama(command, port, log.name) as server:
            for context in contexts:
                reading, call = asyncio.run(measure(server.wait(), context))
                print(f"| {attention} | {context:,} | {reading:.1f} s | {call * 1000:.0f} ms |")


if __name__ == "__main__":
    main()
