"""vLLM's CPU platform, with defaults that need no compiler and little memory."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from . import START_METHOD

KV_BYTES = 1 << 30
MAX_REQUESTS = 64


class Platform(CpuPlatform):  # type: ignore[misc]
    jit_warmup = False  # the interpreter compiles nothing

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is not None:
            parser.set_defaults(
                enforce_eager=True,
                async_scheduling=False,  # it overlaps nothing on a CPU, and delays each verdict
                kv_cache_memory_bytes=KV_BYTES,
                max_num_seqs=MAX_REQUESTS,
            )

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = cls.jit_warmup

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """vLLM's would turn async scheduling off, and spawn every process."""
        asked = vllm_config.scheduler_config.async_scheduling, os.environ[START_METHOD]
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling, os.environ[START_METHOD] = asked

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """A worker calls this before any operation."""
        from vllm.triton_utils import HAS_TRITON

        from . import interpreter, operations

        super().register_triton_kernel_overrides()
        operations.install()
        if HAS_TRITON:
            interpreter.install()
