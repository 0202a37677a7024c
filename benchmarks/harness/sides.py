"""A benchmark's own servers, beside the rig and off the target's cores: tails and gateways."""

import asyncio
import contextlib
import tempfile
import time
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.harness.rig import Rig, await_ready, body
from benchmarks.harness.servers import cpu_seconds, free_port
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.figures import decode_rate
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import llama_cpp, machine, models, showcase
from spectre.gateway.tools.demo.engine import GIB
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.demo.servers import GATEWAY, Server, serve_command, stop_all
from spectre.gateway.tools.demo.sglang import SGLANG
from spectre.gateway.tools.terminal import ToolError, log

LINK_SECONDS = 90
WARM_UP_TOKENS = 40
PACE_TOKENS = 16  # plain steps are all alike, so a few give a baseline's rate
POLL_SECONDS = 0.25
IDLE_SECONDS = 3  # at under IDLE_SHARE of a core: the work is over
IDLE_SHARE = 0.25
TAIL_BYTES = {"sglang": 3.1 * GIB, "llama.cpp": 0.7 * GIB}  # with a gateway


@dataclass(frozen=True)
class TailKind:
    engine: str
    model: str = demo.DRAFTER
    plugin: bool = False
    sglang: tuple[str, ...] = SGLANG

    def fetch(self) -> models.Model:
        """Downloads the model, and converts it if the engine needs that."""
        model = models.find(self.model)
        models.download(model)
        return llama_cpp.as_gguf(model) if self.engine == "llama.cpp" else model


TAILS = {
    "llama.cpp": TailKind("llama.cpp"),
    "sglang": TailKind("sglang"),
    "sglang-plugin": TailKind("sglang", plugin=True),
    "gpt2": TailKind("sglang", "openai-community/gpt2"),
}


@dataclass(frozen=True)
class Tail:
    launch: Launch
    server: Server

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.launch.url("drafter"))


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


class Gateway:
    def __init__(
        self, session: aiohttp.ClientSession, tail: Tail, server: Server, url: str
    ) -> None:
        self.tail = tail
        self.server = server
        self.endpoint = Endpoint(url)
        self._session = session

    def stop(self) -> None:
        stop_all([self.server])

    def side(self, name: str) -> Side:
        return Side(name, self.endpoint, is_gateway=True)

    async def warm_up(self) -> None:
        """It learns as it runs, so it first answers a prompt that is not measured."""
        await await_ready(self._session, f"{self.endpoint.url}/spectre/ready", self.server)
        await self.until(lambda state: state and not state["problem"], LINK_SECONDS)
        await self._ask([{"role": "user", "content": showcase.WARM_UP}], WARM_UP_TOKENS)

    async def time_prefills(self, source: list[Prompt]) -> None:
        """Compression goes by the measured prefill speeds, and cached prompts show it none."""
        *_, last = (prompt for prompt in source if prompt.group == "summarization")
        messages = [{"role": "user", "content": last.messages[-1]["content"][:1200]}]
        await self._ask(messages, PACE_TOKENS, cache_salt=str(time.time()))

    async def until(self, condition: Any, seconds: float) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        while not condition(state := await self.speculation()):
            if time.monotonic() > deadline:
                raise self.server.failure(f"is stuck: {state.get('problem') or state}")
            await asyncio.sleep(POLL_SECONDS)
        return state

    async def models(self) -> dict[str, Any]:
        """Each model's part of the status."""
        async with self._session.get(f"{self.endpoint.url}/spectre/status") as response:
            return (await response.json())["models"]

    async def speculation(self) -> dict[str, Any]:
        return (await self.models())["target"]["replicas"][0].get("speculation") or {}

    async def counters(self) -> counters.Counters:
        return await counters.read(self._session, self.endpoint) or {}

    async def prime(self, wave: list[Prompt]) -> float | None:
        """Keeps the prompts open until each has had a draft, so that the tail has read them.

        A new prompt is read behind the target's own prefill, which the rig's cache has removed.
        Returns the mean time to the first draft, or None if the gateway made none.
        """
        before = await self.counters()
        activity = Activity(self.tail.server.descendants())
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
        return await stream.ask(self._session, self.endpoint, body(messages, tokens, **more))


class PrimedRun(Run):
    """A side's tail prefills the prompts just before they are timed."""

    def __init__(self, held: Rig, work: Workload, gateways: dict[str, Gateway]) -> None:
        super().__init__(held.session, work)
        self._gateways = gateways

    async def time(self, side: Side, wave: list[Prompt], *rest: Any) -> None:
        if side.name in self._gateways:
            await self._gateways[side.name].prime(wave)
        done = len(side.trials)
        await super().time(side, wave, *rest)
        for trial in side.trials[done:]:
            if rate := decode_rate([trial.answer]):
                log(f"  {trial.prompt.group}, {side.name}: {rate:.2f} tokens/s")


class Servers(contextlib.AbstractContextManager["Servers"]):
    """Starts servers, and stops at its end those that are left."""

    def __init__(self, rig: Rig, settings: list[tuple[str, Any]], streams: int = 2) -> None:
        """`settings` go to the target of every gateway."""
        self._rig, self._settings, self._streams = rig, dict(settings), streams
        self._started: list[Server] = []
        self.logs = Path(tempfile.mkdtemp(prefix="spectre-benchmark-"))
        log(f"The logs of tails and gateways are in {self.logs}")

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        stop_all(self._started)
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
        kind: type[Gateway] = Gateway,
    ) -> Gateway:
        """Warmed up. `target` and `drafter` are added to those models' settings."""
        port = free_port()
        config = replace(tail.launch, port=port).gateway_config()
        config["models"]["target"] |= (
            {"urls": [self._rig.plugin.url]} | self._settings | (target or {})
        )
        config["models"]["drafter"] |= {"urls": [tail.endpoint.url]} | (drafter or {})
        path = self.logs / f"gateway-{port}.yaml"
        words = serve_command(path, config, command)
        server = Server(words, path.with_suffix(".log"), cores=self._rig.state.other_cores)
        self._started.append(server)
        gateway = kind(self._rig.session, tail, server, f"http://{config['listen']}")
        try:
            await gateway.warm_up()
        except (ToolError, stream.AnswerError):
            gateway.stop()
            raise
        return gateway

    def _tail(self, kind: TailKind) -> Tail:
        engine = {"drafter_engine": kind.engine, "drafter_plugin": kind.plugin}
        engine["sglang"] = kind.sglang
        launch = self._rig.launch("drafter", kind.fetch(), llama_streams=self._streams, **engine)
        logs = Path(tempfile.mkdtemp(prefix="tail-", dir=self.logs))
        self._started.append(server := launch.start_engine("drafter", logs))
        return Tail(launch, server)
