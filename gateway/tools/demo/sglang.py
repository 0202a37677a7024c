"""SGLang as the demo's target or drafter."""

import importlib.util
from dataclasses import dataclass

from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.engine import Engine, as_words
from spectre.gateway.tools.demo.servers import PYTHON
from spectre.gateway.tools.terminal import ToolError

SGLANG = (*PYTHON, "-c", "from sglang.cli.main import main; main()")
PLUGIN_FLAGS = ("--speculative-algorithm", "SPECTRE")
TAIL_FLAGS = ("--enable-priority-scheduling", "--disable-priority-preemption")
# SGLang stops itself after a step of 300 s, which a long prompt's prefill can take on one core.
CPU_WATCHDOG_SECONDS = 3600
GPU_FRACTION = 0.9
# SGLang's default GPU kernels take only 16 bits.
GPU_FLOAT32_FLAGS = ["--attention-backend", "triton", "--disable-prefill-cuda-graph"]
GPU_FLOAT32_VARIABLES = {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch"}


def require() -> None:
    if importlib.util.find_spec("sglang") is None:
        raise ToolError(
            "the demo needs SGLang: pip install 'spectre-gateway[sglang]'. Or pass"
            " --target-engine vllm --drafter-engine vllm"
        )


@dataclass(frozen=True)
class Sglang(Engine):
    program: tuple[str, ...]
    target_flags: tuple[str, ...]
    drafter_plugin: bool
    ready_path = "/ready"

    def command(self, gpu_share: float) -> list[str]:
        settings = self.settings
        flags: dict[str, object] = {
            "model-path": settings.model.folder,
            "served-model-name": settings.role,
            "host": machine.HOST,
            "port": settings.port,
            "max-total-tokens": settings.kv_tokens,
            "context-length": settings.context,
            "dtype": settings.dtype_flag,
        }
        if settings.on_cpu:
            flags["device"] = "cpu"
            flags["watchdog-timeout"] = CPU_WATCHDOG_SECONDS
        else:
            flags["mem-fraction-static"] = f"{GPU_FRACTION * gpu_share:.3f}"
        words = as_words(flags)
        if not settings.on_cpu and settings.dtype == "float32":
            words += GPU_FLOAT32_FLAGS
        words += self._speculation_flags() if settings.role == "target" else TAIL_FLAGS
        return [*self.program, "serve", *words]

    def variables(self) -> dict[str, str]:
        env = {TARGET_VARIABLE: "1"} if self._stacks else {}
        if not self.settings.on_cpu:
            env |= machine.cuda_toolkit()
            env |= GPU_FLOAT32_VARIABLES if self.settings.dtype == "float32" else {}
        if self.settings.role == "drafter" and self.drafter_plugin:
            env["SPECTRE_DRAFTER"] = "1"
        return env

    @property
    def _stacks(self) -> bool:
        """Whether the plugin runs on top of a local drafter, which then is the algorithm."""
        return self.settings.local_drafter is not None and self.target_flags == PLUGIN_FLAGS

    def _speculation_flags(self) -> tuple[str, ...]:
        local, length = self.settings.local_drafter, self.settings.local_length
        if local is None:
            return self.target_flags
        return (
            *("--speculative-algorithm", "STANDALONE"),
            *("--speculative-draft-model-path", str(local.folder)),
            *("--speculative-num-steps", str(length), "--speculative-eagle-topk", "1"),
            *("--speculative-num-draft-tokens", str(length + 1)),
            *(() if self._stacks else self.target_flags),
        )
