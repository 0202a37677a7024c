"""What the demo needs to know of an engine, whichever it is."""

import os
import sysconfig
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.models import Model

GIB = 1 << 30
ENGINE_BYTES = 5 * GIB // 2  # a torch engine's processes, without weights and KV
# Left alone, engines turn float32 weights into float16, which CPUs are slow at.
CPU_DTYPE = "bfloat16"


@dataclass(frozen=True)
class Settings:
    role: str  # also the model's name
    model: Model
    port: int
    threads: int
    on_cpu: bool
    dtype: str | None
    kv_tokens: int
    local_drafter: Model | None  # that the engine runs itself
    local_length: int

    @property
    def models(self) -> list[Model]:
        return [self.model, self.local_drafter] if self.local_drafter else [self.model]

    @property
    def context(self) -> int:
        return min(model.context for model in self.models)

    @property
    def dtype_flag(self) -> str | None:
        return self.dtype or (CPU_DTYPE if self.on_cpu else None)


@dataclass(frozen=True)
class Engine(ABC):
    settings: Settings
    ready_path: ClassVar[str] = "/health"
    process_bytes: ClassVar[int] = ENGINE_BYTES

    @abstractmethod
    def command(self, gpu_share: float) -> list[str]:
        """`gpu_share`: of the GPU memory that is free when the engine starts."""

    @abstractmethod
    def variables(self) -> dict[str, str]:
        """To add to its environment."""

    def model_bytes(self) -> int:
        """Of its weights and KV pool."""
        dtype, tokens = self.settings.dtype or CPU_DTYPE, self.settings.kv_tokens
        return sum(model.memory(dtype, tokens) for model in self.settings.models)


def as_words(flags: dict[str, object]) -> list[str]:
    """Leaves out those with no value."""
    return [word for key, value in flags.items() if value for word in (f"--{key}", str(value))]


def common_variables() -> dict[str, str]:
    # SGLang calls its own port to warm up, and may look for build tools beside it.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    return {
        "no_proxy": f"{direct},{machine.HOST}",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "HF_HUB_OFFLINE": "1",
    }
