"""How long one client's load holds up another's stream, in the gateway's own CPU time.

    python -m benchmarks.proxy.stalls [--against CHECKOUT] [--only WORD ...]

Each load meets a fresh gateway. The innocent stream has an event every 2 ms. Its engine and its
client run on the gateway's core, so that the gateway cannot work unseen while they wait for a core.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import os
import re
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import uvloop

from benchmarks.harness import checkouts, results
from benchmarks.harness.servers import free_port, listen, until_async
from benchmarks.proxy import servers
from benchmarks.proxy.backend import MODEL, chat
from benchmarks.proxy.heavy_loads import LOADS, Load
from benchmarks.proxy.load import judge
from benchmarks.proxy.servers import Server
from spectre.gateway.tools.demo.servers import serve_command

EVENT_SECONDS = 0.002
MAX_WAIT_MS = 50


class Result(NamedTuple):
    wait_ms: float  # infinite if the stream broke
    cpu_ms: float
    added_mb: float
    outcome: str
    right: bool


def _follow_stream(port: int, pid: int, core: int, events: Any, longest: Any) -> None:
    os.sched_setaffinity(0, [core])
    with socket.create_connection(("127.0.0.1", port)) as stream:
        stream.sendall(servers.raw_request(chat(10**9, stream=True, step=EVENT_SECONDS)))
        last = None
        while stream.recv(1 << 16):
            now = servers.cpu_seconds(pid)
            longest.value = max(longest.value, now - (last or now))
            events.value += 1
            last = now


class Innocent:
    """In a process of its own, so that making the load does not delay it."""

    def __init__(self, gateway: Server, core: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._events = context.RawValue("q", 0)
        self.longest = context.RawValue("d", 0.0)
        arguments = gateway.port, gateway.process.pid, core, self._events, self.longest
        self.process = context.Process(target=_follow_stream, args=arguments, daemon=True)
        self.process.start()

    async def flows(self) -> bool:
        """Waits for some more events."""
        wanted = self._events.value + 50
        with contextlib.suppress(TimeoutError):
            await until_async(lambda: self._events.value >= wanted or not self.process.is_alive())
        return self._events.value >= wanted


def _memory(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def _gateway(
    folder: Path, checkout: Path, core: int, models: dict[str, Any], files: int | None
) -> Server:
    port = free_port()
    command = serve_command(folder / "stalls.yaml", {"listen": port, "models": models})
    if files:
        command = [servers.program("prlimit"), f"--nofile={files}", *command]
    log = folder / f"stalls-{port}.log"
    return Server(command, port, log, core, checkouts.environment(folder, checkout))


async def _measure(load: Load, checkout: Path, folder: Path, backend: Server, core: int) -> Result:
    async with contextlib.AsyncExitStack() as stack:
        models = {**await load.models(partial(listen, stack)), MODEL: {"urls": backend.url}}
        gateway = stack.enter_context(_gateway(folder, checkout, core, models, load.files))
        await asyncio.to_thread(gateway.wait)
        innocent = Innocent(gateway, core)
        stack.callback(innocent.process.kill)
        await load.prepare()
        if not await innocent.flows():
            raise SystemExit(f"the stream did not start:\n{gateway.log.read_text()[-2000:]}")
        session = aiohttp.ClientSession(gateway.url, connector=aiohttp.TCPConnector(limit=0))
        await stack.enter_async_context(session)

        pid = gateway.process.pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak of the resident set
        resident, cpu = _memory(pid, "VmRSS"), gateway.cpu_seconds()
        innocent.longest.value = 0.0
        outcome, right = await load.run(session, gateway.port)
        wait = 1000 * innocent.longest.value if await innocent.flows() else float("inf")
        added = _memory(pid, "VmHWM") - resident
        right = right and added < load.max_megabytes
        return Result(wait, 1000 * (gateway.cpu_seconds() - cpu), added, outcome, right)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="in a load's name")
    args = parser.parse_args()
    names = [name for name in LOADS if any(word in name for word in args.only)]
    if not names:
        parser.error(f"no load has such a name; they are: {'; '.join(LOADS)}")
    logging.getLogger("aiohttp.server").disabled = True  # of the connections cut at the end
    _, core = servers.take_cores()
    columns = ["Load", "Side", "Longest wait, ms", "CPU in all, ms", "Memory added, MB", "Outcome"]
    results.head("Beside an innocent stream (scripted engines)", columns)
    targets = {}
    with servers.workspace() as (folder, stack):
        backend = stack.enter_context(servers.backend(folder, core)).wait()
        for name in names:
            for side, checkout in checkouts.sides(args.against).items():
                got = uvloop.run(_measure(LOADS[name](), checkout, folder, backend, core))
                figures = (f"{figure:.0f}" for figure in got[:3])
                results.row([name, side, *figures, got.outcome])
                if side == checkouts.THIS:
                    targets[name] = got.wait_ms <= MAX_WAIT_MS and got.right
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
