"""vLLM as the demo's target or drafter. It may be in another Python environment than ours."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.engine import CPU_DTYPE, Engine, as_words
from spectre.gateway.tools.terminal import ToolError

TAIL_FLAGS = ("--scheduling-policy", "priority", "--enable-prompt-tokens-details")
# With a KV pool of a given size, this is only the share of the GPU that has to be free at start.
GPU_FLAGS = ("--gpu-memory-utilization", "0.01")
MAX_REQUESTS = 64  # a GPU's default of up to 1,024 costs memory, and CUDA graphs to capture
PLUGINS = "spectre", "spectre_cpu"  # as pyproject.toml names them
_HAS_PLUGIN = (
    "from importlib.metadata import entry_points;"
    f" print({PLUGINS[0]!r} in entry_points(group='vllm.general_plugins').names)"
)


def find_program() -> Path:
    """The one on PATH, else that of our environment, else that of `make vllm`, which is in ours."""
    folders = [*os.get_exec_path(), f"{sys.prefix}/bin", f"{sys.prefix}/vllm/bin"]
    if found := shutil.which("vllm", path=os.pathsep.join(folders)):
        return Path(found).absolute()
    raise ToolError("there is no vllm on PATH. Install vLLM, or run `make vllm`")


def python_of(program: Path) -> list[str] | None:
    """The interpreter that runs it. None if it is some other script, with no Python beside it."""
    with program.open("rb") as file:
        first = os.fsdecode(file.readline(4096))
    if first.startswith("#!") and "python" in first:
        return first[2:].split()
    beside = shutil.which("python", path=program.resolve().parent)
    return [beside] if beside else None


def require_plugin(program: Path) -> None:
    """A target needs it, and so does any engine on a CPU."""
    if (python := python_of(program)) is None:
        return
    try:
        # From the root, so that no checkout in the working folder passes for an installed one.
        ask = [*python, "-c", _HAS_PLUGIN]
        answer = subprocess.run(ask, capture_output=True, text=True, cwd="/")
    except OSError as error:
        raise ToolError(f"{program} cannot start: {python[0]}: {error.strerror}") from None
    if answer.stdout.split()[-1:] != ["True"]:
        raise ToolError(
            f"{program} does not have SPECTRE's plugin. Install it there, from a checkout with"
            f" `{shlex.join(python)} -m pip install .`, or take that vllm off PATH and run"
            " `make vllm`"
        )


def variables_for(program: Path) -> dict[str, str]:
    """For any vLLM server of ours."""
    env = {
        "PATH": os.pathsep.join([str(program.parent), *os.get_exec_path()]),  # its build tools
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": machine.HOST,  # for the sockets between its own processes
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # which `make vllm` leaves out, and which needs nvcc
    }
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:  # vLLM then loads no others
        env["VLLM_PLUGINS"] = ",".join(filter(None, [allowed, *PLUGINS]))
    return env


class Vllm(Engine):
    def command(self, gpu_share: float) -> list[str]:
        settings = self.settings
        dtype = settings.dtype or CPU_DTYPE
        pool = sum(model.kv_bytes(dtype, settings.kv_tokens) for model in settings.models)
        flags: dict[str, object] = {
            "served-model-name": settings.role,
            "host": machine.HOST,
            "port": settings.port,
            "kv-cache-memory-bytes": pool,
            "max-model-len": settings.context,
            "max-num-seqs": MAX_REQUESTS,
            "dtype": settings.dtype_flag,
        }
        if local := settings.local_drafter:
            config = {"method": "draft_model", "model": str(local.folder)}
            length = {"num_speculative_tokens": settings.local_length}
            flags["speculative-config"] = json.dumps(config | length)
        words = as_words(flags)
        words += () if settings.on_cpu else GPU_FLAGS
        words += () if settings.role == "target" else TAIL_FLAGS
        return [str(find_program()), "serve", str(settings.model.folder), *words]

    def variables(self) -> dict[str, str]:
        env = variables_for(find_program())
        if self.settings.role == "target":
            env |= {TARGET_VARIABLE: "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
        elif self.settings.on_cpu:
            env["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # the older one needs no Triton interpreter
        return env
