"""A benchmark's own servers, beside the rig and off the target's cores: tails and gateways."""

import asyncio
import contextlib
import itertools
import os
import socket
import tempfile
import time
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.rig import BODY, SALT, Rig, await_ready
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.trials import Side
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import llama_cpp, machine, models, showcase
from spectre.gateway.tools.demo.launch import GIB, Launch
from spectre.gateway.tools.demo.servers import PYTHON, Server
from spectre.gateway.tools.terminal import ToolError, note

GATEWAY = [*PYTHON, "-m", "spectre.gateway"]
LINK_SECONDS = 90
WARM_UP_TOKENS = 40
POLL_SECONDS = 0.25
IDLE_SECONDS = 3  # at under IDLE_SHARE of a core: the work is over
IDLE_SHARE = 0.25
TAIL_BYTES = {"sglang": 3.1 * GIB, "llama.cpp": 0.7 * GIB}  # with a gateway


@dataclass(frozen=True)
class TailKind:
    engine: str
    model: str = demo.DRAFTER
    plugin: bool = False


TAILS = {
    "llama.cpp": TailKind("llama.cpp"),
    "sglang": TailKind("sglang"),
    "sglang-plugin": TailKind("sglang", plugin=True),
    "gpt2": TailKind("sglang", "openai-community/gpt2"),
}


class Process:
    """A server, with all that it has started."""

    def __init__(self, server: Server, url: str) -> None:
        self.server, self.endpoint = server, Endpoint(url)

    def stop(self) -> None:
        self.server.stop()
        self.server.wait()

    def pin(self, cores: list[int]) -> None:
        for process in self.processes():
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)

    def processes(self) -> list[psutil.Process]:
        """The server's own comes first. Listing them takes milliseconds."""
        if self.server.exited():
            return []
        return psutil.Process(self.server.pid).children(recursive=True)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


class Tail(Process):
    def __init__(self, launch: Launch, logs: Path) -> None:
        self.launch, self._logs = launch, logs
        super().__init__(launch.start_engine("drafter", logs), launch.url("drafter"))

    def restart(self) -> None:
        self.stop()
        self.server = self.launch.start_engine("drafter", self._logs)


class Activity:
    """Tells from their CPU time when processes have gone idle."""

    def __init__(self, processes: list[psutil.Process]) -> None:
        self._processes = processes
        self._samples: deque[tuple[float, float]] = deque()

    def idle(self) -> bool:
        now, total = time.monotonic(), cpu_seconds(self._processes)
        self._samples.append((now, total))
        while len(self._samples) > 1 and now - self._samples[1][0] >= IDLE_SECONDS:
            self._samples.popleft()
        since, used = self._samples[0]
        return now - since >= IDLE_SECONDS and total - used < IDLE_SHARE * (now - since)


class Gateway(Process):
    def __init__(self, rig: Rig, tail: Tail, server: Server, url: str) -> None:
        super().__init__(server, url)
        self.tail, self._session = tail, rig.session

    def side(self, name: str) -> Side:
        return Side(name, self.endpoint, is_gateway=True)

    async def warm_up(self) -> None:
        """It learns as it runs, so it first answers a prompt that is not measured."""
        await await_ready(self._session, f"{self.endpoint.url}/spectre/ready", self.server)
        deadline = time.monotonic() + LINK_SECONDS
        while not (state := await self.speculation()).get("drafting"):
            if time.monotonic() > deadline:
                raise self.server.failure(f"is not drafting: {state.get('problem')}")
            await asyncio.sleep(POLL_SECONDS)
        await self._ask([{"role": "user", "content": showcase.WARM_UP}], WARM_UP_TOKENS)

    async def speculation(self) -> dict[str, Any]:
        async with self._session.get(f"{self.endpoint.url}/spectre/status") as response:
            status = await response.json()
        return status["models"]["target"]["replicas"][0].get("speculation") or {}

    async def counters(self) -> counters.Counters:
        return await counters.read(self._session, self.endpoint) or {}

    async def prime(self, wave: list[Prompt]) -> float | None:
        """Keeps the prompts open until each has had a draft, so that the tail has read them.

        A new prompt is read behind the target's own prefill, which the rig's cache has removed.
        Returns the mean time to the first draft, or None if the gateway made none.
        """
        before = await self.counters()
        activity = Activity(self.tail.processes())
        asking = [asyncio.create_task(self._ask(p.messages, 512, ignore_eos=True)) for p in wave]
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                growth: counters.Counters = {}
                counters.add_growth(growth, before, await self.counters())
                drafts = counters.total(growth, "first_drafts")
                if drafts >= len(wave):
                    return counters.total(growth, "first_draft_seconds") / drafts
                if activity.idle() or any(task.done() for task in asking):
                    return None
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
            await self._await_no_sequences()

    async def _await_no_sequences(self) -> None:
        for _ in range(40):
            await asyncio.sleep(POLL_SECONDS)
            if not (await self.speculation()).get("sequences"):
                return

    async def _ask(self, messages: Any, tokens: int, **more: Any) -> stream.Answer:
        body = BODY | {"messages": messages, "max_tokens": tokens, "cache_salt": SALT} | more
        return await stream.ask(self._session, self.endpoint, body)


class Servers(contextlib.AbstractContextManager["Servers"]):
    """Starts servers, and stops at its end those that are left."""

    def __init__(self, rig: Rig, settings: list[tuple[str, Any]], streams: int = 2) -> None:
        """`settings` go to the target of every gateway."""
        self._rig, self._settings, self._streams = rig, dict(settings), streams
        self._ports = itertools.count(rig.port + 20)
        self._started: list[Process] = []
        self.logs = Path(tempfile.mkdtemp(prefix="spectre-benchmark-"))
        note(f"The logs of tails and gateways are in {self.logs}")

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        for process in self._started:
            process.server.stop()
        for process in self._started:
            process.server.wait()
        self._started.clear()

    async def tails(self, *kinds: TailKind) -> list[Tail]:
        needed = sum(TAIL_BYTES[kind.engine] for kind in kinds)
        if needed > (free := machine.free_memory()):
            raise ToolError(
                f"these tails need {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free"
            )
        tails = [self._tail(kind) for kind in kinds]
        for tail in tails:
            await await_ready(self._rig.session, tail.launch.ready_url("drafter"), tail.server)
        return tails

    async def gateway(
        self,
        tail: Tail,
        target: dict[str, Any] | None = None,
        drafter: dict[str, Any] | None = None,
        command: list[str] = GATEWAY,
    ) -> Gateway:
        """Warmed up. `target` and `drafter` are added to those models' settings."""
        port = self._port()
        config = replace(tail.launch, port=port).gateway_config()
        config["models"]["target"] |= (
            {"urls": [self._rig.plugin.url]} | self._settings | (target or {})
        )
        config["models"]["drafter"] |= {"urls": [tail.endpoint.url]} | (drafter or {})
        path = self.logs / f"gateway-{port}.yaml"
        path.write_text(yaml.safe_dump(config, sort_keys=False))
        words = [*command, "serve", "--config", str(path)]
        server = Server(path.stem, words, {}, self._rig.state.other_cores, self.logs)
        gateway = Gateway(self._rig, tail, server, f"http://{config['listen']}")
        self._started.append(gateway)
        try:
            await gateway.warm_up()
        except (ToolError, stream.AnswerError):
            gateway.stop()
            raise
        return gateway

    def _tail(self, kind: TailKind) -> Tail:
        model = models.find(kind.model)
        models.download(model)
        if kind.engine == "llama.cpp":
            model = llama_cpp.as_gguf(model)
        state, port = self._rig.state, self._port()
        cores = state.target_cores, state.other_cores
        # A launch puts its drafter two ports after its own.
        gpu = machine.free_gpu_memory()
        launch = Launch(
            {"drafter": model}, None, "auto", port - 2, *cores, gpu, kind.engine, kind.plugin
        )
        launch = replace(launch, llama_streams=self._streams)
        (logs := self.logs / f"tail-{port}").mkdir()
        self._started.append(tail := Tail(launch, logs))
        return tail

    def _port(self) -> int:
        for port in self._ports:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind((machine.HOST, port))
                return port
        raise AssertionError
