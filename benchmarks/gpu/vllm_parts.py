"""The parts for vLLM: the plugin against vLLM without speculation."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.gpu import client, draft_kinds, exactness, host, speed
from benchmarks.gpu.servers import Pair, new_pair
from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import vllm
from spectre.gateway.tools.demo.models import DTYPE_BYTES

CONTEXT = 2048  # more than any prompt with its answer
REHEARSAL_BATCH = 4  # at most: the interpreter takes a batch one row at a time
EXTENSION = "benchmarks.gpu.vllm_worker.Extension"
# The route by which a worker is asked for its settings.
DEVELOPMENT_ROUTES = {"VLLM_SERVER_DEV_MODE": "1"}


@contextlib.asynccontextmanager
async def start_pair(dtype: str, kv_tokens: int, logs: Path) -> AsyncIterator[Pair]:
    program = vllm.find_program()
    async with new_pair(client.VllmClient, dtype, kv_tokens, logs) as (pair, folder):
        pool = pair.shape.kv_values(kv_tokens) * DTYPE_BYTES[dtype]
        flags = ["--served-model-name", client.MODEL, "--load-format", "dummy", "--dtype", dtype]
        flags += ["--worker-extension-cls", EXTENSION, "--kv-cache-memory-bytes", str(pool)]
        flags += ["--max-model-len", str(CONTEXT), "--max-num-seqs", str(max(speed.LENGTHS))]
        if host.on_gpu():
            flags += vllm.GPU_FLAGS
            # Or Triton's attention would multiply in TF32.
            variables = {"TRITON_F32_DEFAULT": "ieee"} if dtype == "float32" else {}
        else:
            flags.append("--async-scheduling")  # a GPU's default
            variables = {"SPECTRE_CPU": "1", "OMP_NUM_THREADS": "1"}
        pair.interpreted = not host.on_gpu()
        pair.record_command(variables, ["vllm", "serve", "MODEL", *flags], {TARGET_VARIABLE: "1"})
        env = vllm.variables_for(program) | DEVELOPMENT_ROUTES | variables
        command = [str(program), "serve", folder, *flags]
        pair.start_engine("stock", command, env)
        pair.start_engine("plugin", command, env | {TARGET_VARIABLE: "1"})
        for side, url in pair.urls.items():
            await pair.poll(f"{url}/health")
            reply = await pair.client.post(f"{url}/collective_rpc", {"method": "resolved_settings"})
            (pair.settings[side],) = reply["results"]
        yield pair


def is_as_deployed(pair: Pair) -> bool:
    """Whether the plugin's engine has async scheduling and, on a GPU, full CUDA graphs."""
    settings = pair.settings["plugin"]
    has_graphs = "FULL" in settings["CUDA graphs"]
    if settings["Async scheduling"] == "on" and (has_graphs or not host.on_gpu()):
        return True
    print("\n**The plugin's engine runs without async scheduling or without full CUDA graphs.**")
    return False


async def run_exactness(dtype: str, logs: Path) -> bool:
    async with start_pair(dtype, exactness.KV_TOKENS, logs) as pair:
        pair.describe()
        return await draft_kinds.check(pair) and is_as_deployed(pair)


async def run_speed(batch: int, logs: Path) -> bool:
    batch = batch if host.on_gpu() else min(batch, REHEARSAL_BATCH)
    async with start_pair("bfloat16", speed.kv_tokens(batch, speed.lengths(batch)), logs) as pair:
        pair.describe()
        return await speed.measure(pair, batch)
