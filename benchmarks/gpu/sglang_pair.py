"""Starts stock SGLang and SGLang with the plugin."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from benchmarks.gpu import host, model
from benchmarks.gpu.client import SglangClient
from benchmarks.gpu.servers import Pair, new_pair
from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import machine, sglang
from spectre.gateway.tools.demo.servers import PYTHON


@contextlib.asynccontextmanager
async def start_pair(
    dtype: str, kv_tokens: int, logs: Path, head_requests: int = 0
) -> AsyncIterator[Pair]:
    """With `head_requests`, both engines have an EAGLE3 head, and run so many requests at once."""
    flags, variables = _deviations(dtype)
    flags += ["--load-format", "dummy", "--dtype", dtype, "--max-total-tokens", str(kv_tokens)]
    reserved = model.HEAD_BYTES if head_requests else 0
    async with new_pair(SglangClient, dtype, kv_tokens, logs, reserved) as (pair, folder):
        own_flags, own_variables = sglang.PLUGIN_FLAGS, {}
        if head_requests:
            (head := Path(folder, "head")).mkdir()
            model.save_head(pair.shape, head)
            flags += _head_flags(str(head), head_requests)
            own_flags, own_variables = (), {TARGET_VARIABLE: "1"}
            pair.head_steps = model.HEAD_STEPS
        typed = ["sglang", "serve", "MODEL", *flags]
        pair.record_command(variables, typed, own_variables, own_flags)
        env = (machine.cuda_toolkit() if host.on_gpu() else {}) | variables
        command = [*PYTHON, "-m", "benchmarks.gpu.engine", "serve", "--model-path", folder, *flags]
        pair.start_engine("stock", command, env)
        pair.start_engine("plugin", [*command, *own_flags], env | own_variables)
        for side, url in pair.urls.items():
            await pair.poll(f"{url}/ready")
            async with pair.session.get(f"{url}/server_info") as response:
                pair.settings[side] = _resolved(await response.json())
        yield pair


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


def _head_flags(folder: str, requests: int) -> list[str]:
    flags = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", folder]
    flags += ["--speculative-num-steps", str(model.HEAD_STEPS), "--speculative-eagle-topk", "1"]
    return [*flags, "--max-running-requests", str(requests)]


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
        return flags + sglang.GPU_FLOAT32_FLAGS, sglang.GPU_FLOAT32_VARIABLES
    if not host.has_sglang_kernels():
        flags += ["--attention-backend", "triton", "--disable-prefill-cuda-graph"]
    return flags, {}
