"""The two large engines of every benchmark: stock SGLang, and SGLang with the plugin.

    python -m benchmarks.rig

holds them until Ctrl-C, in about 14 GiB. A benchmark uses a running rig if it finds one on its
--port, with the prompts that earlier ones left in its caches, and else starts its own.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import aiohttp
import psutil

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import machine, models
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.demo.servers import Server
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError, note

BODY = {"model": "target", "temperature": 0}
SALT = "benchmark"  # one for all benchmarks, so that each engine prefills a prompt only once
KV_TOKENS, GPU_KV_TOKENS = 8192, 32768  # the caps also let all engines share one GPU
START_SECONDS = 900
STOCK_PORT = 10  # from the rig's first


class StockLaunch(Launch):
    def command(self, role: str) -> list[str]:
        words = super().command(role)
        at = words.index("--speculative-algorithm")
        return words[:at] + words[at + 2 :]


@dataclass(frozen=True)
class State:
    """What the process that holds the engines tells the others."""

    target: str
    holder: int
    started: float  # with the id, this names the process
    target_cores: list[int]
    other_cores: list[int]
    logs: str


class Rig:
    def __init__(self, session: aiohttp.ClientSession, port: int, state: State) -> None:
        self.session, self.port, self.state = session, port, state
        self.plugin = Endpoint(f"http://{machine.HOST}:{port + 1}")
        self.stock = Endpoint(f"http://{machine.HOST}:{port + STOCK_PORT + 1}")

    async def prefill(self, prompts: list[Prompt]) -> None:
        """Untimed, and on both halves of the machine."""

        async def read(engine: Endpoint) -> None:
            for prompt in prompts:
                body = BODY | {"messages": prompt.messages, "max_tokens": 1, "cache_salt": SALT}
                answer = await stream.ask(self.session, engine, body)
                if engine is self.plugin and not self._record(prompt).exists():
                    self._record(prompt).write_text(str(answer.first_token_seconds))

        note(f"Prefilling {len(prompts)} prompts")
        self.pin(self.stock, self.state.other_cores)
        try:
            await asyncio.gather(read(self.stock), read(self.plugin))
        finally:
            self.pin(self.stock, self.state.target_cores)

    def prefill_seconds(self, prompt: Prompt) -> float:
        """When `prefill` first sent it to the target."""
        return float(self._record(prompt).read_text())

    def pin(self, engine: Endpoint, cores: list[int]) -> None:
        port = engine.url.rpartition(":")[2]
        for keeper in psutil.Process(self.state.holder).children():
            if any(port in child.cmdline() for child in keeper.children()):
                for process in keeper.children(recursive=True):
                    for thread in process.threads():
                        with contextlib.suppress(ProcessLookupError):
                            os.sched_setaffinity(thread.id, cores)
                return
        raise ToolError(f"the engine on port {port} is gone. Its log is in {self.state.logs}")

    def _record(self, prompt: Prompt) -> Path:
        digest = hashlib.sha256(json.dumps(prompt.messages).encode()).hexdigest()
        return Path(self.state.logs, f"prefill-{digest[:16]}")


async def await_ready(
    session: aiohttp.ClientSession, url: str, server: Server | None = None
) -> None:
    for _ in range(4 * START_SECONDS):
        if server and server.exited():
            raise server.failure()
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with session.get(url, timeout=aiohttp.ClientTimeout(5)) as response:
                if response.ok:
                    return
        await asyncio.sleep(0.25)
    raise ToolError(f"{url} is not ready after {START_SECONDS} s")


def _running(file: Path) -> State | None:
    with contextlib.suppress(OSError, psutil.Error):
        state = State(**json.loads(file.read_text()))
        holder = psutil.Process(state.holder)
        if abs(holder.create_time() - state.started) < 2 and holder.children():
            return state
    return None


def _start(target: str, port: int, stack: contextlib.ExitStack) -> tuple[State, list[Server]]:
    model = models.find(target)
    models.download(model)
    cores, gpu = machine.split_cores(), machine.free_gpu_memory()
    logs = Path(tempfile.mkdtemp(prefix="spectre-rig-"))
    servers = []
    for name, kind, first in (("plugin", Launch, port), ("stock", StockLaunch, port + STOCK_PORT)):
        machine.check_port(first + 1, f"{name} engine")
        (logs / name).mkdir()
        tokens = GPU_KV_TOKENS if gpu else KV_TOKENS
        launch = kind({"target": model}, None, "auto", first, *cores, gpu, kv_tokens=tokens)
        servers.append(server := launch.start_engine("target", logs / name))
        stack.callback(server.wait)
    for server in servers:
        stack.callback(server.stop)
    this = psutil.Process()
    return State(target, this.pid, this.create_time(), *cores, str(logs)), servers


@contextlib.asynccontextmanager
async def connect(target: str | None, port: int) -> AsyncIterator[Rig]:
    file = Path(tempfile.gettempdir(), f"spectre-rig-{os.getuid()}-{port}.json")
    with contextlib.ExitStack() as stack:
        state, servers = _running(file), [None, None]
        if state is None:
            state, servers = _start(target or demo.TARGET, port, stack)
            file.write_text(json.dumps(asdict(state)))
            stack.callback(file.unlink)
        elif target not in (None, state.target):
            raise ToolError(f"the rig on port {port} holds {state.target}: pass another --port")
        note(f"The rig holds {state.target}. Its logs are in {state.logs}")
        os.sched_setaffinity(0, state.other_cores)
        async with stream.client() as session:
            rig = Rig(session, port, state)
            for engine, server in zip((rig.plugin, rig.stock), servers, strict=True):
                await await_ready(session, f"{engine.url}/ready", server)
            rig.pin(rig.stock, state.target_cores)  # a benchmark may have died in `prefill`
            yield rig


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--target", metavar="MODEL", help=f"default: the rig's, or {demo.TARGET}")
    made.add_argument("--port", type=int, default=8100, help="the first of about 200")
    return made


def run(
    args: argparse.Namespace, work: Callable[[argparse.Namespace, Rig], Awaitable[None]]
) -> None:
    async def connected() -> None:
        async with connect(args.target, args.port) as rig:
            await work(args, rig)

    try:
        signal = run_until_signalled(connected())
    except (ToolError, stream.AnswerError) as error:
        sys.exit(f"error: {error}")
    sys.exit(signal and 128 + signal)


async def _hold(_: argparse.Namespace, rig: Rig) -> None:
    print(f"Ready: stock at {rig.stock.url}, the plugin at {rig.plugin.url}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    run(parser(__doc__).parse_args(), _hold)
