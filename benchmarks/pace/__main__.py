"""Whether one gateway core keeps up with a GPU: a real gateway between scripted engines.

    python -m benchmarks.pace [--streams 128] [--step 25] [--workers 1] [--tails stock plugin]

The gateway has the first cores, one for each worker, and the engines and the clients have the
last. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvloop
import yaml
from aiohttp import web

from benchmarks.harness import results
from benchmarks.harness.servers import free_port
from benchmarks.pace.engines import Pair

BODY = b'{"model":"target","stream":true,"messages":[{"role":"user","content":"%b"}]}'
BODY %= b"word " * 3200
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: pace\r\nContent-Type: application/json\r\n"
REQUEST += b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
COLUMNS = ["Tail", "Workers", "Streams", "Rounds", "Added ms: median", "p99", "To the tail, p99"]
COLUMNS += ["And back, p99", "On time", "Tokens a step", "CPU µs a stream and round", "Busy"]


class Client(asyncio.Protocol):
    """Asks again as soon as an answer ends."""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(REQUEST)

    def data_received(self, data):
        if data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
            self.transport.write(REQUEST)


@contextlib.contextmanager
def gateway(args, workers, target, tail, port):
    models = {
        "target": {"urls": [target], "drafters": ["tail"], "compression": {"method": "none"}},
        "tail": {"urls": [tail]},
    }
    models["target"]["mode"] = args.mode
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gateway.yaml")
        path.write_text(yaml.safe_dump({"listen": f"127.0.0.1:{port}", "models": models}))
        command = [sys.executable, "-P", "-m", "spectre.gateway", "serve", "--config", str(path)]
        with Path(folder, "log").open("w+") as log:
            server = psutil.Popen(
                [*command, "--workers", str(workers)],
                stdout=subprocess.DEVNULL,
                stderr=log,
                preexec_fn=lambda: os.sched_setaffinity(0, CORES[: min(workers, len(CORES) - 1)]),
            )
            try:
                yield server
            except BaseException:
                print(Path(log.name).read_text()[-2000:], file=sys.stderr)
                raise
            finally:
                for process in (*server.children(recursive=True), server):
                    process.kill()
                server.wait()


async def measure(args, tail, workers, streams):
    call = [ms / 1000 for ms in args.call]
    pair = Pair(args.step / 1000, call, args.context, args.tokens, tail == "plugin")
    runner = web.AppRunner(
        pair.application(), access_log=None, handler_cancellation=True, shutdown_timeout=0.1
    )
    await runner.setup()
    *engines, port = (free_port() for _ in range(3))
    for each in engines:
        await web.TCPSite(runner, "127.0.0.1", each, backlog=4096).start()
    loop, clients = asyncio.get_running_loop(), []
    with gateway(args, workers, *(f"http://127.0.0.1:{each}" for each in engines), port) as server:
        async with asyncio.timeout(60):
            while pair.links < workers:
                await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        for _ in range(streams):
            clients.append((await loop.create_connection(Client, "127.0.0.1", port))[0])
            await asyncio.sleep(2 / streams)
        await asyncio.sleep(args.warm_up)
        gc.collect()
        gc.disable()  # of the scripts: their pauses would count against the gateway
        processes = [server, *server.children(recursive=True)]
        pair.rounds.clear()
        pair.committed = pair.stepped = 0
        began, before = time.monotonic(), cpu_seconds(processes)
        await asyncio.sleep(args.seconds)
        used, seconds = cpu_seconds(processes) - before, time.monotonic() - began
        show([tail, workers, streams], pair, used, seconds)
        gc.enable()
        for client in clients:
            client.abort()
    await runner.cleanup()


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def show(cells, pair, used, seconds):
    rounds = [each for each in pair.rounds if each.deadline]
    whole = [each for each in rounds if each.drafted]
    if len(whole) < 2:
        return results.row([*cells, len(rounds), "**it did not draft**"])
    out = [1000 * (each.called - each.verdict) for each in whole]
    back = [1000 * (each.drafted - each.replied) for each in whole]
    added = list(map(sum, zip(out, back, strict=True)))
    on_time = sum(each.drafted <= each.deadline for each in whole) / len(rounds)
    times = (
        statistics.median(added),
        *(statistics.quantiles(t, n=100)[-1] for t in (added, out, back)),
    )
    figures = [f"{on_time:.1%}", f"{pair.committed / pair.stepped:.2f}"]
    figures += [f"{1e6 * used / pair.stepped:.0f}", results.percent(used / seconds)]
    results.row([*cells, len(rounds), *(f"{ms:.1f}" for ms in times), *figures])


async def run(args):
    os.sched_setaffinity(0, CORES[-1:])
    results.head(f"{args.step:g} ms steps, {args.context} tokens of context (scripted)", COLUMNS)
    for _ in range(args.repeats):
        for workers in args.workers:
            for streams in args.streams:
                for tail in args.tails:
                    await measure(args, tail, workers, streams * workers)


CORES = sorted(os.sched_getaffinity(0))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tails", nargs="+", choices=["stock", "plugin"], default=["stock", "plugin"])
    add("--streams", nargs="+", type=int, default=[128], help="for each worker")
    add("--workers", nargs="+", type=int, default=[1])
    add("--step", type=float, default=25, metavar="MS")
    add("--call", nargs=2, type=float, default=[2, 2], metavar="MS", help="overhead, each token")
    add("--context", type=int, default=4000)
    add("--tokens", type=int, default=1000, help="in each answer")
    add("--mode", default="auto")
    add("--warm-up", type=float, default=4, metavar="SECONDS")
    add("--seconds", type=float, default=20)
    add("--repeats", type=int, default=1)
    if len(CORES) < 2:
        parser.error("it needs two cores")
    logging.getLogger("aiohttp.server").disabled = True  # of the connections cut at the end
    uvloop.run(run(parser.parse_args()))
