"""Simulated: a real gateway on one core, between scripted engines at a GPU's pace on another.

    python -m benchmarks.pace [LOAD ...] [--repeats 5] [--against CHECKOUT] [--stock-tail]

docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import tempfile
from pathlib import Path

import uvloop

from benchmarks.harness import checkouts, results
from benchmarks.harness.servers import LocalServer, cpu_seconds, free_port, listen, until_async
from benchmarks.pace.engines import Engines
from benchmarks.pace.loads import LOADS
from spectre.gateway.tools.demo.servers import serve_command

BODY = b'{"model":"target","stream":true,"messages":[{"role":"user","content":"%b"}]}'
BODY %= b"word " * 1600
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: pace\r\nContent-Type: application/json\r\n"
REQUEST += b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
ARRIVAL_SECONDS = 2  # over which the streams begin
COLUMNS = ["Load", "Side", "Speed-up", "Ideal", "Share", "Acceptance length", "Wait ms"]
COLUMNS += ["CPU µs a sequence and round"]
CORES = sorted(os.sched_getaffinity(0))


class Client(asyncio.Protocol):
    """Asks again as soon as an answer ends."""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(REQUEST)

    def data_received(self, data):
        if data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
            self.transport.write(REQUEST)


def gateway(args, folder, checkout, target, tail):
    settings = {"drafters": ["tail"], "compression": {"method": "none"}, "mode": args.mode}
    models = {"target": {"urls": [target], **settings}, "tail": {"urls": [tail]}}
    port = free_port()
    command = serve_command(folder / "gateway.yaml", {"listen": port, "models": models})
    environment = checkouts.environment(folder, checkout)
    return LocalServer(command, port, folder / "gateway.log", environment, CORES[:1])


async def measure(args, load, folder, checkout):
    """Returns the target's sums over the measured time, and the gateway's CPU seconds in it."""
    engines = Engines(load, args.context, args.tokens, not args.stock_tail, not args.no_branches)
    loop, clients = asyncio.get_running_loop(), []
    async with contextlib.AsyncExitStack() as stack:
        urls = [await listen(stack, engines.application()) for _ in ("target", "tail")]
        server = stack.enter_context(gateway(args, folder, checkout, *urls))
        await until_async(lambda: engines.links)
        await asyncio.sleep(2)  # for the tail's probe
        for _ in range(load.streams):
            clients.append((await loop.create_connection(Client, "127.0.0.1", server.port))[0])
            await asyncio.sleep(ARRIVAL_SECONDS / load.streams)
        await asyncio.sleep(args.warm_up)
        gc.disable()  # of the scripts: their pauses would count against the gateway
        processes = server.family()
        engines.spent.clear()
        before = cpu_seconds(processes)
        await asyncio.sleep(args.seconds)
        measured = engines.spent.copy(), cpu_seconds(processes) - before
        gc.enable()
        for client in clients:
            client.abort()
    return measured


def figures(load, spent, cpu):
    speed_up = spent["tokens"] / spent["plain_tokens"]
    return [
        f"{speed_up:.2f}x",
        f"{load.ideal():.2f}x",
        f"{speed_up / load.ideal():.1%}",
        f"{spent['tokens'] / spent['sequences']:.2f}",
        f"{1000 * spent['wait'] / spent['rounds']:.1f}",
        f"{1e6 * cpu / spent['sequences']:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    results.add_parts(parser, list(LOADS))
    add = parser.add_argument
    add("--against", type=Path, metavar="CHECKOUT")
    add("--stock-tail", action="store_true", help="with no drafter plugin, and no confidences")
    add("--no-branches", action="store_true", help="as from a tail with pages of several tokens")
    add("--context", type=int, default=2000)
    add("--tokens", type=int, default=1000, help="in each answer")
    add("--mode", default="auto")
    add("--warm-up", type=float, default=3, metavar="SECONDS")
    add("--seconds", type=float, default=15)
    add("--repeats", type=int, default=1)
    args = parser.parse_args()
    if len(CORES) < 2:
        parser.error("it needs two cores")
    logging.getLogger("aiohttp.server").disabled = True  # of the connections cut at the end
    os.sched_setaffinity(0, CORES[-1:])
    results.head("At a GPU's pace (simulated)", COLUMNS)
    for name in args.parts:
        for side, checkout in [*checkouts.sides(args.against).items()] * args.repeats:
            with tempfile.TemporaryDirectory() as folder:
                measured = uvloop.run(measure(args, LOADS[name], Path(folder), checkout))
            results.row([name, side, *figures(LOADS[name], *measured)])


if __name__ == "__main__":
    main()
