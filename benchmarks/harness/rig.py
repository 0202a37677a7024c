"""The two large engines of every benchmark: stock SGLang, and SGLang with the plugin."""

import argparse
import asyncio
import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.harness.servers import free_port, until_async
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench.prompts import Prompt, choose, load
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import machine, models
from spectre.gateway.tools.demo.launch import ROLES, Launch
from spectre.gateway.tools.demo.servers import Server, stop_all
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError, log

BODY = {"model": "target", "temperature": 0}
SALT = "benchmark"  # one for all benchmarks, so that each engine prefills a prompt only once
KV_TOKENS, GPU_KV_TOKENS = 8192, 32768  # the caps also let all engines share one GPU
SHORT = 1000  # characters
START_SECONDS = 900
STOCK_PORT = 10  # from the rig's first

Engines = Callable[[Launch, Launch], tuple[Launch, Launch]]  # the plugin's, and the stock one


def body(messages: Any, tokens: int, **more: Any) -> dict[str, Any]:
    """A greedy request, which shares the engines' prefix caches with all others."""
    return BODY | {"messages": messages, "max_tokens": tokens, "cache_salt": SALT} | more


def short(prompts: list[Prompt]) -> list[Prompt]:
    return [p for p in prompts if sum(len(str(m["content"])) for m in p.messages) <= SHORT]


def load_prompts(args: argparse.Namespace) -> list[Prompt]:
    """All but those that `choose` takes first from a file. The built-in ones are too few."""
    prompts = load(args.prompts)
    taken = choose(prompts, args.skip) if args.prompts else []
    if len(taken) == len(prompts):
        raise ToolError(f"--skip {args.skip} leaves none of the prompts in {args.prompts}")
    return [prompt for prompt in prompts if prompt not in taken]


def pin(processes: list[psutil.Process], cores: list[int]) -> None:
    for process in processes:
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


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
                answer = await stream.ask(self.session, engine, body(prompt.messages, 1))
                if engine is self.plugin and not self._record(prompt).exists():
                    self._record(prompt).write_text(str(answer.first_token_seconds))

        log(f"Prefilling {len(prompts)} prompts")
        self.pin(self.stock, self.state.other_cores)
        try:
            await asyncio.gather(read(self.stock), read(self.plugin))
        finally:
            self.pin(self.stock, self.state.target_cores)

    async def count_tokens(self, text: str) -> int:
        async with self.session.post(f"{self.stock.url}/tokenize", json={"prompt": text}) as reply:
            return len((await reply.json())["tokens"])

    def launch(self, role: str, model: models.Model, **settings: Any) -> Launch:
        """For one more engine beside the rig, on a free port."""
        first = free_port() - ROLES.index(role)
        cores = self.state.target_cores, self.state.other_cores
        gpu = machine.free_gpu_memory()
        return Launch({role: model}, None, "auto", first, *cores, gpu, **settings)

    def prefill_seconds(self, prompt: Prompt) -> float:
        """When `prefill` first sent it to the target."""
        return float(self._record(prompt).read_text())

    def pin(self, engine: Endpoint, cores: list[int]) -> None:
        port = engine.url.rpartition(":")[2]
        for reaper in psutil.Process(self.state.holder).children():
            if any(port in child.cmdline() for child in reaper.children()):
                return pin(reaper.children(recursive=True), cores)
        raise ToolError(f"the engine on port {port} is gone. Its log is in {self.state.logs}")

    def _record(self, prompt: Prompt) -> Path:
        digest = hashlib.sha256(json.dumps(prompt.messages).encode()).hexdigest()
        return Path(self.state.logs, f"prefill-{digest[:16]}")


async def is_ready(session: aiohttp.ClientSession, url: str, seconds: float = 5) -> bool:
    with contextlib.suppress(aiohttp.ClientError, OSError):
        async with session.get(url, timeout=aiohttp.ClientTimeout(seconds)) as response:
            return response.ok
    return False


async def await_ready(
    session: aiohttp.ClientSession, url: str, server: Server | None = None
) -> None:
    async def ready() -> bool:
        if server and server.exited():
            raise server.failure()
        return await is_ready(session, url)

    try:
        await until_async(ready, START_SECONDS, interval=0.25)
    except TimeoutError:
        raise ToolError(f"{url} is not ready after {START_SECONDS} s") from None


def _unchanged(plugin: Launch, stock: Launch) -> tuple[Launch, Launch]:
    return plugin, stock


def _running(file: Path) -> State | None:
    with contextlib.suppress(OSError, psutil.Error):
        state = State(**json.loads(file.read_text()))
        holder = psutil.Process(state.holder)
        if abs(holder.create_time() - state.started) < 2 and holder.children():
            return state
    return None


def _start(
    target: str, port: int, stack: contextlib.ExitStack, engines: Engines
) -> tuple[State, list[Server]]:
    model = models.find(target)
    models.download(model)
    cores, gpu = machine.split_cores(), machine.free_gpu_memory()
    logs = Path(tempfile.mkdtemp(prefix="spectre-rig-"))
    tokens = GPU_KV_TOKENS if gpu else KV_TOKENS
    launch = Launch({"target": model}, None, "auto", port, *cores, gpu, kv_tokens=tokens)
    launch, stock = engines(launch, replace(launch, port=port + STOCK_PORT, target_flags=()))
    servers: list[Server] = []
    stack.callback(stop_all, servers)
    for name, each in (("plugin", launch), ("stock", stock)):
        machine.check_port(each.port + 1, f"{name} engine")
        (logs / name).mkdir()
        servers.append(each.start_engine("target", logs / name))
    this = psutil.Process()
    return State(target, this.pid, this.create_time(), *cores, str(logs)), servers


@contextlib.asynccontextmanager
async def connect(
    target: str | None, port: int, engines: Engines | None = None
) -> AsyncIterator[Rig]:
    """`engines` changes how the two are started, so a running rig will not do."""
    file = Path(tempfile.gettempdir(), f"spectre-rig-{os.getuid()}-{port}.json")
    with contextlib.ExitStack() as stack:
        state, servers = _running(file), [None, None]
        if state is None:
            state, servers = _start(target or demo.TARGET, port, stack, engines or _unchanged)
            file.write_text(json.dumps(asdict(state)))
            stack.callback(file.unlink)
        elif engines or target not in (None, state.target):
            raise ToolError(f"the rig on port {port} holds {state.target}: pass another --port")
        log(f"The rig holds {state.target}. Its logs are in {state.logs}")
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
    made.add_argument("--port", type=int, default=8100, help="the rig takes N+1 and N+11")
    return made


def run(
    args: argparse.Namespace, work: Callable[[argparse.Namespace, Rig], Awaitable[None]]
) -> None:
    async def connected() -> None:
        async with connect(args.target, args.port) as rig:
            await work(args, rig)

    until_signalled(connected())


def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Runs a benchmark, and exits with its status."""
    try:
        signal = run_until_signalled(work)
    except (ToolError, stream.AnswerError) as error:
        sys.exit(f"error: {error}")
    sys.exit(signal and 128 + signal)
