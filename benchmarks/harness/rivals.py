"""For `speedup`: other ways to speed up the same target, each as a server of its own."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import rig
from benchmarks.harness.servers import free_port
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import gguf, llama_cpp, machine, models
from spectre.gateway.tools.demo.engine import ENGINE_BYTES, GIB
from spectre.gateway.tools.demo.servers import PYTHON, Server, stop_all
from spectre.gateway.tools.demo.sglang import SGLANG
from spectre.gateway.tools.terminal import ToolError

KV_TOKENS = 2560  # for one prompt at a time
NGRAM_ON_CPU = (*PYTHON, str(Path(__file__).with_name("ngram_on_cpu.py")))


@contextlib.asynccontextmanager
async def _serving(held: rig.Rig, server: Server, url: str, path: str) -> AsyncIterator[Endpoint]:
    try:
        await rig.await_ready(held.session, url + path, server)
        yield Endpoint(url)
    finally:
        stop_all([server])


def _check_memory(held: rig.Rig, overhead: int) -> None:
    needed = overhead + models.find(held.state.target).memory("bfloat16", KV_TOKENS)
    if machine.free_gpu_memory() is None and needed > machine.free_memory():
        raise ToolError(f"it needs {needed / GIB:.1f} GiB of memory beside the rig")


def _logs() -> Path:
    return Path(tempfile.mkdtemp(prefix="spectre-rival-"))


def sglang(held: rig.Rig, *flags: str, whole_machine: bool = False, program=SGLANG):
    _check_memory(held, ENGINE_BYTES)
    state = held.state
    model = models.find(state.target)
    launch = held.launch("target", model, kv_tokens=KV_TOKENS, target_flags=flags, sglang=program)
    if whole_machine:
        launch = replace(launch, target_cores=state.target_cores + state.other_cores)
    return _serving(held, launch.start_engine("target", _logs()), launch.url("target"), "/ready")


def ngram(held: rig.Rig, width: int):
    flags = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", str(width)]
    if machine.free_gpu_memory() is not None:
        return sglang(held, *flags)
    return sglang(held, *flags, "--speculative-ngram-max-bfs-breadth", "1", program=NGRAM_ON_CPU)


def eagle3(held: rig.Rig, head: str):
    return sglang(held, "--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", head)


def llama(held: rig.Rig, drafted: int):
    """The target in 16 bits, as on SGLang. With `drafted` tokens a step, from the usual tail."""
    _check_memory(held, GIB // 2)
    target, tail = models.find(held.state.target), models.find(demo.DRAFTER)
    port, cores = free_port(), held.state.target_cores
    command = [llama_cpp.find_server(), "--model", str(gguf.convert(target.folder, "F16"))]
    command += ["--host", machine.HOST, "--port", str(port), "--threads", str(len(cores))]
    command += ["--parallel", "1", "--ctx-size", str(KV_TOKENS), "--cache-ram", "0"]
    env = {}
    if machine.free_gpu_memory() is None:
        command, env = [*command, "--flash-attn", "off"], llama_cpp.CPU_ENVIRONMENT
    if drafted:
        command += ["--spec-type", "draft-simple", "--spec-draft-n-max", str(drafted)]
        command += ["--model-draft", str(gguf.convert(tail.folder))]
    server = Server(command, _logs() / "llama.cpp.log", env, cores)
    return _serving(held, server, f"http://{machine.HOST}:{port}", "/health")
