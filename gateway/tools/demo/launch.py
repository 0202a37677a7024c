"""How the demo's engines and gateway are started: commands, cores and memory."""

import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import llama_cpp, machine
from spectre.gateway.tools.demo.models import Model
from spectre.gateway.tools.demo.servers import PYTHON, Server, serve_command
from spectre.gateway.tools.terminal import ToolError

ROLES = ("gateway", "target", "drafter")  # in the order of their ports
GIB = 1 << 30
KV_TOKENS = 8192
ENGINE_BYTES = 5 * GIB // 2  # an engine's processes, without weights and KV
GPU_ENGINE_BYTES = 2 * GIB  # CUDA context, graphs and activations; a guess
GPU_FRACTION = 0.9
SGLANG = (*PYTHON, "-c", "from sglang.cli.main import main; main()")
PLUGIN_FLAGS = ("--speculative-algorithm", "SPECTRE")
LOCAL_LENGTH = 3  # SGLang's default for STANDALONE
TAIL_FLAGS = ("--enable-priority-scheduling", "--disable-priority-preemption")
# SGLang's default GPU kernels take only 16 bits.
GPU_FLOAT32_FLAGS = ["--attention-backend", "triton", "--disable-prefill-cuda-graph"]
GPU_FLOAT32_VARIABLES = {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch"}


@dataclass(frozen=True)
class Launch:
    models: dict[str, Model]  # by role
    dtype: str | None
    mode: str
    port: int
    target_cores: list[int]
    other_cores: list[int]
    gpu_memory: int | None  # None: on the CPU
    drafter_engine: str = "sglang"
    drafter_plugin: bool = False
    kv_tokens: int = KV_TOKENS  # of each SGLang engine
    llama_streams: int = 2  # that a llama.cpp drafter can draft for at once
    target_flags: tuple[str, ...] = PLUGIN_FLAGS
    sglang: tuple[str, ...] = SGLANG
    local_drafter: Model | None = None  # that the target runs itself
    local_length: int = LOCAL_LENGTH

    def url(self, role: str) -> str:
        return f"http://{machine.HOST}:{self._port(role)}"

    def ready_url(self, role: str) -> str:
        if role == "gateway":
            return f"{self.url(role)}/spectre/ready"
        return self.url(role) + ("/ready" if self._is_sglang(role) else "/health")

    def check_memory(self) -> None:
        host = ENGINE_BYTES * sum(map(self._is_sglang, self.models))
        if self.gpu_memory is None:
            host += sum(map(self._model_bytes, self.models))
        else:
            _require("GPU memory", self._gpu_bytes(*self.models), self.gpu_memory)
        _require("memory", host, machine.free_memory())

    def engine_order(self) -> list[list[str]]:
        """On a GPU one at a time, as SGLang sizes its pool from the memory free at its start."""
        return [["target", "drafter"]] if self.gpu_memory is None else [["drafter"], ["target"]]

    def command(self, role: str) -> list[str]:
        model = self.models[role]
        if not self._is_sglang(role):
            address = ["--host", machine.HOST, "--port", str(self._port(role)), "--alias", role]
            on_cpu = self.gpu_memory is None
            own = llama_cpp.flags(model, self.llama_streams, len(self.other_cores), on_cpu=on_cpu)
            return [llama_cpp.find_server(), *address, *own]
        flags = {
            "model-path": model.folder,
            "served-model-name": role,
            "host": machine.HOST,
            "port": self._port(role),
            "max-total-tokens": self.kv_tokens,
            "context-length": min(each.context for each in self._loaded(role)),
            "dtype": self.dtype,
        }
        if self.gpu_memory is None:
            # Left alone, SGLang turns float32 weights into float16, which CPUs are slow at.
            flags |= {"device": "cpu", "dtype": self.dtype or "bfloat16"}
        else:
            share = 1 if role == "target" else self._gpu_bytes(role) / self._gpu_bytes(*self.models)
            flags["mem-fraction-static"] = f"{GPU_FRACTION * share:.3f}"
        words = [w for key, value in flags.items() if value for w in (f"--{key}", str(value))]
        if self.gpu_memory is not None and self.dtype == "float32":
            words += GPU_FLOAT32_FLAGS
        words += self._speculation_flags() if role == "target" else TAIL_FLAGS
        return [*self.sglang, "serve", *words]

    def start_engine(self, role: str, logs: Path) -> Server:
        env = engine_variables()
        if self.gpu_memory is None:
            env |= {"SPECTRE_CPU": "1", "OMP_NUM_THREADS": str(len(self.cores(role)))}
            env |= {} if self._is_sglang(role) else llama_cpp.CPU_ENVIRONMENT
        elif self._is_sglang(role):
            env |= machine.cuda_toolkit()
            env |= GPU_FLOAT32_VARIABLES if self.dtype == "float32" else {}
        # Also the 0, since the user's shell may export the variable.
        env[TARGET_VARIABLE] = "1" if role == "target" and self._stacks else "0"
        if role == "drafter" and self.drafter_plugin:
            env["SPECTRE_DRAFTER"] = "1"
        return Server(self.command(role), logs / f"{role}.log", env, self.cores(role))

    def gateway_config(self) -> dict[str, Any]:
        models = {
            "target": {"urls": [self.url("target")], "drafters": ["drafter"], "mode": self.mode},
            "drafter": {"urls": [self.url("drafter")]},
        }
        return {"listen": f"{machine.HOST}:{self.port}", "models": models}

    def start_gateway(self, logs: Path) -> Server:
        command = serve_command(logs / "gateway.yaml", self.gateway_config())
        return Server(command, logs / "gateway.log", cores=self.cores("gateway"))

    def cores(self, role: str) -> list[int]:
        if self.gpu_memory is not None:
            return sorted(os.sched_getaffinity(0))
        return self.target_cores if role == "target" else self.other_cores

    @property
    def _stacks(self) -> bool:
        """Whether the plugin runs on top of a local drafter, which then is the algorithm."""
        return self.local_drafter is not None and self.target_flags == PLUGIN_FLAGS

    def _speculation_flags(self) -> tuple[str, ...]:
        if self.local_drafter is None:
            return self.target_flags
        return (
            *("--speculative-algorithm", "STANDALONE"),
            *("--speculative-draft-model-path", str(self.local_drafter.folder)),
            *("--speculative-num-steps", str(self.local_length), "--speculative-eagle-topk", "1"),
            *("--speculative-num-draft-tokens", str(self.local_length + 1)),
            *(() if self._stacks else self.target_flags),
        )

    def _loaded(self, role: str) -> list[Model]:
        """The models in one engine."""
        local = [self.local_drafter] if role == "target" and self.local_drafter else []
        return [self.models[role], *local]

    def _is_sglang(self, role: str) -> bool:
        return role == "target" or self.drafter_engine == "sglang"

    def _port(self, role: str) -> int:
        return self.port + ROLES.index(role)

    def _model_bytes(self, role: str) -> int:
        model = self.models[role]
        if self._is_sglang(role):
            dtype = self.dtype or "bfloat16"
            return sum(each.memory(dtype, self.kv_tokens) for each in self._loaded(role))
        return model.memory("float16", llama_cpp.kv_tokens(model, self.llama_streams))

    def _gpu_bytes(self, *roles: str) -> int:
        return sum(self._model_bytes(role) + GPU_ENGINE_BYTES for role in roles)


def engine_variables() -> dict[str, str]:
    # SGLang calls its own port to warm up, and may look for build tools beside it.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    return {
        "no_proxy": f"{direct},{machine.HOST}",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "HF_HUB_OFFLINE": "1",
    }


def _require(what: str, needed: int, free: int) -> None:
    if needed > free:
        raise ToolError(
            f"these models need about {needed / GIB:.1f} GiB of {what}, and {free / GIB:.1f} GiB"
            " is free. Free some, or pass a smaller --target, like"
            " HuggingFaceTB/SmolLM2-360M-Instruct"
        )
