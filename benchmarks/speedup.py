"""The headline figures: the demo's deployment against stock SGLang on the target's own cores.

    python benchmarks/speedup.py --prompts question.jsonl [--json FOLDER] [SUITE ...]

It takes about 19 GiB. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from spectre.gateway.endpoint import Endpoint
from spectre.gateway.tools import demo, machine, models, prompts, stream
from spectre.gateway.tools.launch import Launch
from spectre.gateway.tools.report import report
from spectre.gateway.tools.servers import Server
from spectre.gateway.tools.tables import render
from spectre.gateway.tools.trials import Run, Side, Workload

MODES = ("auto", "ordinary", "parallel")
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
# Each suite: the sides beside the baseline, the streams, and what it changes in a greedy request.
# The first always runs: it times the prefills, and leaves the prompts cached for the others.
SUITES: dict[str, tuple[tuple[str, ...], int, dict[str, Any]]] = {
    "first-token": (("auto",), 1, {"max_tokens": 4}),
    "greedy": (MODES, 1, {}),
    "sampled": (("auto",), 1, {"temperature": 0.7}),
    "json": (("auto",), 1, {"response_format": JSON}),
    "streams": (("auto",), 4, {}),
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


async def measure(args: argparse.Namespace, servers: dict[str, tuple[str, Server]]) -> None:
    chosen = prompts.choose(prompts.load(args.prompts), args.per_group)
    async with stream.client() as session:
        for name, (url, server) in servers.items():
            await await_ready(session, name, url, server)
        await asyncio.sleep(5)  # SGLang's own warm-up request
        for suite in dict.fromkeys(["first-token", *(args.suites or SUITES)]):
            names, streams, changes = SUITES[suite]
            sides = [Side(name, Endpoint(servers[name][0])) for name in ("stock", *names)]
            body = {"model": "target", "max_tokens": 96, "temperature": 0} | changes
            work = Workload(chosen, body, streams, salt="benchmark")
            await Run(session, work, lambda _: None).measure(sides)
            result = report(work, sides, interrupted=False)
            print(f"\n# {suite}\n{render(result)}", flush=True)
            if args.json:
                (args.json / f"{suite}.json").write_bytes(msgspec.json.encode(result))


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
        asyncio.run(measure(args, servers))


if __name__ == "__main__":
    main()
