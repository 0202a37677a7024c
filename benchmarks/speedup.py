"""The headline figures: the demo's deployment against stock SGLang on the target's own cores.

    python benchmarks/speedup.py --prompts question.jsonl [--json FOLDER] [SUITE ...]

It takes about 19 GiB. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil

from spectre.gateway.endpoint import Endpoint
from spectre.gateway.tools import demo, machine, models, prompts, stream
from spectre.gateway.tools.launch import Launch
from spectre.gateway.tools.prompts import Prompt
from spectre.gateway.tools.report import report
from spectre.gateway.tools.servers import Server
from spectre.gateway.tools.tables import render
from spectre.gateway.tools.trials import Run, Side, Workload

MODES = ("auto", "ordinary", "parallel")
BODY = {"model": "target", "max_tokens": 96, "temperature": 0}
SALT = "benchmark"  # one for all suites, so that each engine prefills a prompt only once
SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"type": "string"},
        "key_points": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["answer", "key_points"],
    "additionalProperties": False,
}
JSON = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
SHORT = 1000  # characters; longer prompts are prefilled untimed, on both halves of the machine


@dataclass(frozen=True)
class Suite:
    changes: dict[str, Any]  # to a greedy request
    pick: Callable[[list[Prompt]], list[Prompt]]
    modes: tuple[str, ...] = ("auto",)
    streams: int = 1


def short(chosen: list[Prompt]) -> list[Prompt]:
    return [p for p in chosen if sum(len(str(m["content"])) for m in p.messages) <= SHORT]


def half(chosen: list[Prompt]) -> list[Prompt]:
    return chosen[: len(chosen) // 2]


SUITES = {
    "first-token": Suite({"max_tokens": 2}, short),  # first, while the caches are cold
    "greedy": Suite({}, list, MODES),
    "sampled": Suite({"temperature": 0.7}, half),
    "json": Suite({"response_format": JSON}, half),
    "streams": Suite({}, lambda chosen: chosen[:8], streams=4),
}


class StockLaunch(Launch):
    def command(self, role: str) -> list[str]:
        words = super().command(role)
        at = words.index("--speculative-algorithm")
        return words[:at] + words[at + 2 :]


@contextmanager
def deployment(launch: Launch, logs: Path) -> Iterator[dict[str, tuple[str, Server]]]:
    """Each side's URL and server."""
    with ExitStack() as stack:

        def keep(server: Server) -> Server:
            stack.callback(server.wait)
            stack.callback(server.stop)
            return server

        def folder(name: str) -> Path:
            (logs / name).mkdir()
            return logs / name

        stock = StockLaunch(**vars(launch) | {"port": launch.port + 10})
        sides = {
            "stock": (stock.url("target"), keep(stock.start_engine("target", folder("stock"))))
        }
        for role in ("target", "drafter"):
            keep(launch.start_engine(role, logs))
        for index, mode in enumerate(MODES):
            port = launch.port + 20 + index
            server = replace(launch, mode=mode).start_gateway(folder(mode), port)
            sides[mode] = f"http://{machine.HOST}:{port}", keep(server)
        yield sides


async def await_ready(session: aiohttp.ClientSession, name: str, url: str, server: Server) -> None:
    path, sign = ("/ready", b"") if name == "stock" else ("/spectre/status", b'"drafting":true')
    async with asyncio.timeout(900):
        while not server.exited():
            try:
                async with session.get(url + path) as response:
                    if response.ok and sign in (await response.read()).replace(b" ", b""):
                        return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(1)
    raise server.failure()


def pin(url: str, cores: list[int]) -> None:
    """Moves the engine that this process started on that port."""
    port = url.rpartition(":")[2]
    (engine,) = (p for p in psutil.Process().children(recursive=True) if port in p.cmdline())
    for process in (engine, *engine.children(recursive=True)):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, cores)


async def prefill(
    session: aiohttp.ClientSession, launch: Launch, urls: dict[str, str], chosen: list[Prompt]
) -> None:
    async def read(url: str) -> None:
        for prompt in chosen:
            body = BODY | {"messages": prompt.messages, "max_tokens": 4, "cache_salt": SALT}
            await stream.ask(session, Endpoint(url), body)

    pin(urls["stock"], launch.other_cores)
    await asyncio.gather(read(urls["stock"]), read(urls["ordinary"]))
    pin(urls["stock"], launch.target_cores)


async def measure(
    args: argparse.Namespace, launch: Launch, servers: dict[str, tuple[str, Server]]
) -> None:
    chosen = prompts.choose(prompts.load(args.prompts), args.per_group)
    urls = {name: url for name, (url, _) in servers.items()}
    async with stream.client() as session:
        for name, (url, server) in servers.items():
            await await_ready(session, name, url, server)
        for name, suite in SUITES.items():
            if args.suites and name not in args.suites:
                continue
            picked = suite.pick(chosen)
            if name != "first-token":
                await prefill(session, launch, urls, picked)
            sides = [Side(side, Endpoint(urls[side])) for side in ("stock", *suite.modes)]
            work = Workload(picked, BODY | suite.changes, suite.streams, salt=SALT)
            await Run(session, work, lambda _: None).measure(sides)
            result = report(work, sides, interrupted=False)
            print(f"\n# {name}\n{render(result)}", flush=True)
            if args.json:
                (args.json / f"{name}.json").write_bytes(msgspec.json.encode(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--prompts", type=Path, help="default: those built into spectre bench")
    parser.add_argument("--per-group", type=int, default=2)
    parser.add_argument("--port", type=int, default=8100, help="it uses 23 ports from here")
    parser.add_argument("--json", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if args.json:
        args.json.mkdir(parents=True, exist_ok=True)

    found = {"target": models.find(demo.TARGET), "drafter": models.find(demo.DRAFTER)}
    for model in found.values():
        models.download(model)
    launch = Launch(found, None, "auto", args.port, *machine.split_cores(), gpu_memory=None)
    os.sched_setaffinity(0, launch.cores("gateway"))
    logs = Path(tempfile.mkdtemp(prefix="spectre-speedup-"))
    print(f"Logs are in {logs}", flush=True)
    with deployment(launch, logs) as servers:
        asyncio.run(measure(args, launch, servers))


if __name__ == "__main__":
    main()
