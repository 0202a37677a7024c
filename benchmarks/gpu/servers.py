"""A stock engine and one with the plugin on the same device, and gateways before the second."""

import asyncio
import contextlib
import os
import shlex
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.gpu import host, model
from benchmarks.gpu.client import Client
from benchmarks.gpu.tail import Tail
from benchmarks.harness import results
from benchmarks.harness.servers import free_port, listen
from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools import stream
from spectre.gateway.tools.demo import engine
from spectre.gateway.tools.demo.machine import HOST
from spectre.gateway.tools.demo.models import DTYPE_BYTES
from spectre.gateway.tools.demo.servers import Server, serve_command, stop_all

LINK_SECONDS = 60
SIDES = "stock", "plugin"


@dataclass
class Pair:
    shape: model.Shape
    client: Client
    logs: Path
    stack: contextlib.AsyncExitStack
    head_steps: int = 0  # of the EAGLE3 head in both engines; 0 if they have none
    interpreted: bool = False  # their kernels run in Triton's interpreter
    command: str = ""
    added: str = ""  # to that command, for the plugin
    urls: dict[str, str] = field(default_factory=dict)  # of the engines, by side
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # as each resolved them
    servers: list[Server] = field(default_factory=list)

    @property
    def session(self) -> aiohttp.ClientSession:
        return self.client.session

    def start_engine(self, side: str, command: list[str], variables: dict[str, str]) -> None:
        port = free_port()
        self.urls[side] = f"http://{HOST}:{port}"
        paths = os.pathsep.join(filter(None, [str(host.ROOT), os.environ.get("PYTHONPATH")]))
        env = engine.common_variables() | {"PYTHONPATH": paths, TARGET_VARIABLE: "0"} | variables
        self.start(side, [*command, "--host", HOST, "--port", str(port)], env)

    def record_command(
        self,
        variables: dict[str, str],
        words: Sequence[str],
        plugin_variables: dict[str, str],
        plugin_flags: Sequence[str] = (),
    ) -> None:
        """As a user would type it, for `describe`."""
        self.command = _typed(variables, words)
        self.added = _typed(plugin_variables, plugin_flags)

    async def gateway(self, tail: Tail, mode: str) -> str:
        """Starts the tail, and a gateway that it drafts for. Returns the gateway's URL."""
        tail_url = await listen(self.stack, tail.application())
        target = {"urls": [self.urls["plugin"]], "drafters": ["tail"], "mode": mode}
        # The script is the only source of drafts, and it needs whole prompts.
        target |= {"lookup": "off", "compression": {"method": "none"}}
        models = {"target": target, "tail": {"urls": [tail_url]}}
        address, name = f"{HOST}:{free_port()}", f"gateway-{len(self.servers) - len(SIDES)}"
        config = {"listen": address, "shutdown": {"delay": 0}, "models": models}
        self.start(name, serve_command(self.logs / f"{name}.yaml", config))

        def drafting(status: Any) -> bool:
            replicas = status["models"]["target"]["replicas"]
            return any((replica.get("speculation") or {}).get("drafting") for replica in replicas)

        async with asyncio.timeout(LINK_SECONDS):
            await self.poll(f"http://{address}/spectre/status", drafting)
        return f"http://{address}"

    def start(self, name: str, command: list[str], env: dict[str, str] | None = None) -> None:
        self.servers.append(Server(command, self.logs / f"{name}.log", env))

    async def poll(self, url: str, done: Callable[[Any], bool] | None = None) -> None:
        """Until the URL answers, with JSON that satisfies `done` if that is given."""
        while True:
            for server in self.servers:
                if server.exited():
                    raise server.failure()
            with contextlib.suppress(aiohttp.ClientError):
                async with self.session.get(url, raise_for_status=True) as response:
                    if done is None or done(await response.json()):
                        return
            await asyncio.sleep(0.5)

    def alike(self) -> bool:
        """Whether the plugin has left the engine's choices as they are for stock."""
        return self.settings["plugin"] == self.settings["stock"]

    def describe(self) -> None:
        shape = self.shape
        print(
            f"A Llama of {shape.parameters / 1e6:,.0f}M parameters: {shape.num_hidden_layers}"
            f" layers, hidden size {shape.hidden_size}, {shape.vocab_size} tokens. The stock"
            f" engine's command, to which the other adds `{self.added}`:\n\n"
            f"```sh\n{self.command}\n```\n"
        )
        results.head(None, ["Engine", *self.settings["stock"]])
        for side, settings in self.settings.items():
            results.row([side, *settings.values()])


@contextlib.asynccontextmanager
async def new_pair(
    client: type[Client], dtype: str, kv_tokens: int, logs: Path, reserved: int = 0
) -> AsyncIterator[tuple[Pair, str]]:
    """With no engines yet, and the model's folder. `reserved`: each one's further GPU memory."""
    shape = model.TINY
    if memory := host.gpu_memory():
        shape = model.LLAMA_8B.fitted(memory - len(SIDES) * reserved, DTYPE_BYTES[dtype], kv_tokens)
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model.save(shape, Path(folder))
        pair = Pair(shape, client(await stack.enter_async_context(stream.client())), logs, stack)
        stack.callback(stop_all, pair.servers)
        yield pair, folder


def _typed(variables: dict[str, str], words: Sequence[str]) -> str:
    return shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])
