"""A stock engine and one with the plugin on the same device, and gateways before the second."""

import asyncio
import contextlib
import os
import shlex
import tempfile
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.gpu import host, model
from benchmarks.gpu.tail import Tail
from benchmarks.harness import results
from benchmarks.harness.servers import free_port, listen
from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools import stream
from spectre.gateway.tools.demo import launch, machine
from spectre.gateway.tools.demo.machine import HOST
from spectre.gateway.tools.demo.models import DTYPE_BYTES
from spectre.gateway.tools.demo.servers import PYTHON, Server, serve_command, stop_all

LINK_SECONDS = 60
SIDES = "stock", "plugin"


@dataclass
class Pair:
    shape: model.Shape
    session: aiohttp.ClientSession
    logs: Path
    stack: contextlib.AsyncExitStack
    command: str = ""
    added: str = ""  # to that command, for the plugin
    urls: dict[str, str] = field(default_factory=dict)  # of the engines, by side
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # as SGLang resolved them
    servers: list[Server] = field(default_factory=list)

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
        """Whether the plugin has left SGLang's choices as they are for stock."""
        return _resolved(self.settings["plugin"]) == _resolved(self.settings["stock"])

    def describe(self) -> None:
        shape = self.shape
        print(
            f"A Llama of {shape.parameters / 1e6:,.0f}M parameters: {shape.num_hidden_layers}"
            f" layers, hidden size {shape.hidden_size}, {shape.vocab_size} tokens. The stock"
            f" engine's command, to which the other adds `{self.added}`:\n\n"
            f"```sh\n{self.command}\n```\n"
        )
        results.head(None, ["Engine", *_resolved(self.settings["stock"])])
        for side, settings in self.settings.items():
            results.row([side, *_resolved(settings).values()])


def _resolved(settings: dict[str, Any]) -> dict[str, Any]:
    graphs = settings["cuda_graph_config"]["decode"]
    no_graphs = graphs["backend"] == "disabled" or settings["device"] == "cpu"
    return {
        "Attention back end": settings["attention_backend"],
        "Page size": settings["page_size"],
        "Overlap scheduler": "off" if settings["disable_overlap_schedule"] else "on",
        "CUDA graphs": "off" if no_graphs else f"to batch {graphs['max_bs']}",
        "KV tokens": settings["max_total_num_tokens"],
    }


@contextlib.asynccontextmanager
async def start_pair(
    dtype: str, kv_tokens: int, logs: Path, head_requests: int = 0
) -> AsyncIterator[Pair]:
    """With `head_requests`, both engines have an EAGLE3 head, and run so many requests at once."""
    memory = host.gpu_memory()
    if memory and head_requests:
        memory -= len(SIDES) * model.HEAD_BYTES
    shape = model.LLAMA_8B.fitted(memory, DTYPE_BYTES[dtype], kv_tokens) if memory else model.TINY
    flags, variables = _deviations(dtype)
    flags += ["--load-format", "dummy", "--dtype", dtype, "--max-total-tokens", str(kv_tokens)]
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model.save(shape, Path(folder))
        own_flags, own_variables = launch.PLUGIN_FLAGS, {}
        if head_requests:
            head = stack.enter_context(tempfile.TemporaryDirectory())
            model.save_head(shape, Path(head))
            flags += _head_flags(head, head_requests)
            own_flags, own_variables = [], {TARGET_VARIABLE: "1"}
        session = stream.client()
        pair = Pair(shape, await stack.enter_async_context(session), logs, stack)
        stack.callback(stop_all, pair.servers)
        pair.command = _typed(variables, ["sglang", "serve", "MODEL", *flags])
        pair.added = _typed(own_variables, own_flags)
        for side, (own, env) in zip(SIDES, [([], {}), (own_flags, own_variables)], strict=True):
            port = free_port()
            pair.urls[side] = f"http://{HOST}:{port}"
            address = ["--model-path", folder, "--host", HOST, "--port", str(port)]
            command = [*PYTHON, "-m", "benchmarks.gpu.engine", "serve", *address, *flags, *own]
            pair.start(side, command, _environment() | variables | env)
        for side, url in pair.urls.items():
            await pair.poll(f"{url}/ready")
            async with session.get(f"{url}/server_info") as response:
                pair.settings[side] = await response.json()
        yield pair


def _head_flags(folder: str, requests: int) -> list[str]:
    flags = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", folder]
    flags += ["--speculative-num-steps", str(model.HEAD_STEPS), "--speculative-eagle-topk", "1"]
    return [*flags, "--max-running-requests", str(requests)]


def _typed(variables: dict[str, str], words: list[str]) -> str:
    return shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])


def _deviations(dtype: str) -> tuple[list[str], dict[str, str]]:
    """The flags and variables by which the engines have to differ from SGLang's defaults."""
    if not host.on_gpu():
        variables = {"SPECTRE_CPU": "1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
        return ["--device", "cpu"], variables
    # The cap on tokens sizes each pool, and the default would count the other engine against it.
    flags = ["--mem-fraction-static", "0.95"]
    if not host.has_sglang_kernels():
        flags += ["--sampling-backend", "pytorch"]
    if dtype == "float32":
        return flags + launch.GPU_FLOAT32_FLAGS, launch.GPU_FLOAT32_VARIABLES
    if not host.has_sglang_kernels():
        flags += ["--attention-backend", "triton", "--disable-prefill-cuda-graph"]
    return flags, {}


def _environment() -> dict[str, str]:
    paths = os.pathsep.join(filter(None, [str(host.ROOT), os.environ.get("PYTHONPATH")]))
    toolkit = machine.cuda_toolkit() if host.on_gpu() else {}
    return launch.engine_variables() | toolkit | {"PYTHONPATH": paths}
