"""The demo's plan: which engine has which role, with what ports, cores and memory."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.engine import GIB, Engine, Settings, common_variables
from spectre.gateway.tools.demo.llama_cpp import LlamaCpp
from spectre.gateway.tools.demo.models import Model
from spectre.gateway.tools.demo.servers import Server, serve_command
from spectre.gateway.tools.demo.sglang import PLUGIN_FLAGS, SGLANG, Sglang
from spectre.gateway.tools.demo.vllm import Vllm
from spectre.gateway.tools.terminal import ToolError

ROLES = ("gateway", "target", "drafter")  # in the order of their ports
KV_TOKENS = 8192
GPU_ENGINE_BYTES = 2 * GIB  # CUDA context, graphs and activations; a guess
LOCAL_LENGTH = 3  # SGLang's default for STANDALONE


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
    kv_tokens: int = KV_TOKENS  # of each SGLang or vLLM engine
    llama_streams: int = 2  # that a llama.cpp drafter can draft for at once
    target_flags: tuple[str, ...] = PLUGIN_FLAGS  # of an SGLang target
    sglang: tuple[str, ...] = SGLANG
    local_drafter: Model | None = None  # that the target runs itself
    local_length: int = LOCAL_LENGTH
    target_engine: str = "sglang"

    @property
    def interpreted(self) -> bool:
        """Whether the target's kernels run in Triton's interpreter, so that no time is of use."""
        return self.target_engine == "vllm" and self.gpu_memory is None

    def url(self, role: str) -> str:
        return f"http://{machine.HOST}:{self._port(role)}"

    def ready_url(self, role: str) -> str:
        if role == "gateway":
            return f"{self.url(role)}/spectre/ready"
        return self.url(role) + self._engine(role).ready_path

    def check_memory(self) -> None:
        engines = [self._engine(role) for role in self.models]
        host = sum(engine.process_bytes for engine in engines)
        if self.gpu_memory is None:
            host += sum(engine.model_bytes() for engine in engines)
        else:
            _require("GPU memory", self._gpu_bytes(*self.models), self.gpu_memory)
        _require("memory", host, machine.free_memory())

    def engine_order(self) -> list[list[str]]:
        """On a GPU one at a time, as SGLang sizes its pool from the memory free at its start."""
        return [["target", "drafter"]] if self.gpu_memory is None else [["drafter"], ["target"]]

    def command(self, role: str) -> list[str]:
        share = 1 if role == "target" else self._gpu_bytes(role) / self._gpu_bytes(*self.models)
        return self._engine(role).command(share)

    def start_engine(self, role: str, logs: Path) -> Server:
        env = common_variables() | {TARGET_VARIABLE: "0"}  # which the user's shell may export
        if self.gpu_memory is None:
            env |= {"SPECTRE_CPU": "1", "OMP_NUM_THREADS": str(len(self.cores(role)))}
        env |= self._engine(role).variables()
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

    def _engine(self, role: str) -> Engine:
        settings = Settings(
            role=role,
            model=self.models[role],
            port=self._port(role),
            threads=len(self.cores(role)),
            on_cpu=self.gpu_memory is None,
            dtype=self.dtype,
            kv_tokens=self.kv_tokens,
            local_drafter=self.local_drafter if role == "target" else None,
            local_length=self.local_length,
        )
        match self.target_engine if role == "target" else self.drafter_engine:
            case "vllm":
                return Vllm(settings)
            case "llama.cpp":
                return LlamaCpp(settings, self.llama_streams)
        return Sglang(settings, self.sglang, self.target_flags, self.drafter_plugin)

    def _port(self, role: str) -> int:
        return self.port + ROLES.index(role)

    def _gpu_bytes(self, *roles: str) -> int:
        return sum(self._engine(role).model_bytes() + GPU_ENGINE_BYTES for role in roles)


def _require(what: str, needed: int, free: int) -> None:
    if needed > free:
        raise ToolError(
            f"these models need about {needed / GIB:.1f} GiB of {what}, and {free / GIB:.1f} GiB"
            " is free. Free some, or pass a smaller --target, like"
            " HuggingFaceTB/SmolLM2-360M-Instruct"
        )
