"""What SGLang asks of a platform, answered for a CPU with no SGLang kernels."""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

from . import disaggregation, dp_attention

# Uncapped, the pools would take most of the machine's memory.
DEFAULT_KV_TOKENS = 16384
DEFAULT_RECURRENT_STATES = 64
OVERLAP_VARIABLE = "SPECTRE_CPU_OVERLAP"  # for tests: a CPU has nothing to overlap with


class CpuPlatform(CpuSRTPlatform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def apply_server_args_defaults(self, args: Any) -> None:
        from sglang.srt.arg_groups import speculative_hook

        if args.device != "cpu":
            raise ValueError(f"SPECTRE_CPU=1 needs --device cpu, not {args.device}")
        # SGLang's default, whose kernels the wheel lacks. It refuses torch_native for gpt-oss, but
        # falls back to that by itself after the check.
        if args.attention_backend == "intel_amx" and not _is_gpt_oss(args):
            args.attention_backend = "torch_native"
        if args.moe_runner_backend == "auto":
            args.moe_runner_backend = "triton"  # of the runners, this one has a path in torch
        if (args.speculative_eagle_topk or 1) > 1:
            raise ValueError("SPECTRE_CPU=1 verifies only chains: use --speculative-eagle-topk 1")
        args.lora_backend = "torch_native"
        args.disable_overlap_schedule |= os.environ.get(OVERLAP_VARIABLE) != "1"
        speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None  # decided just above
        args.sleep_on_idle = True  # or an idle scheduler spins a core
        if args.max_total_tokens is None:
            args.max_total_tokens = DEFAULT_KV_TOKENS
        if args.max_mamba_cache_size is None:
            args.max_mamba_cache_size = DEFAULT_RECURRENT_STATES
        if args.mem_fraction_static is None:
            args.mem_fraction_static = 0.95  # of the memory free at start: the caps decide
        disaggregation.set_defaults(args)

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("SPECTRE", "EAGLE", "EAGLE3", "STANDALONE")  # NEXTN is EAGLE by now

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        from .eagle import next_slots

        return next_slots

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def init_backend(self) -> None:
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

        def create(runner: Any) -> Any:
            from .attention import CpuAttention

            return CpuAttention(runner)

        ATTENTION_BACKENDS["torch_native"] = create
        # Asked for no device in particular, a CUDA build of torch answers with CUDA.
        device_module = torch.get_device_module
        vars(torch)["get_device_module"] = lambda device=None: device_module(device or "cpu")
        dp_attention.install()

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang.srt.mem_cache import allocation
        from sglang.srt.runtime_context import get_lora, get_parallel, get_spec

        from . import eagle, gpt2, layers, llama, pinning, stand_ins

        allocation.assign_req_to_token_pool_func = _assign_slots
        stand_ins.install(model)
        disaggregation.install()
        lora = bool(get_lora().enable_lora)
        if lora:
            pinning.turn_off_for_lora()
        algorithm = get_spec().speculative_algorithm
        if algorithm not in (None, "SPECTRE", "NGRAM"):
            eagle.install()
        # LoRA's head reads the plain matrix, and so does a drafter that shares it.
        layers.pack(model, head=not (lora or algorithm in ("EAGLE", "EAGLE3")))
        if not lora and get_parallel().tp_size == get_parallel().pp_size == 1:
            llama.fuse(model)
            gpt2.fuse(model)

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

        class Pool(MHATokenToKVPool):  # type: ignore[misc]
            def _init_kv_copy_and_warmup(self) -> None:
                """This is Triton code, and only draft trees copy KV."""

        return Pool if kind == "mha" else None


def _is_gpt_oss(args: Any) -> bool:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return "GptOssForCausalLM" in model_config_of(args._cfg).hf_config.architectures


def _assign_slots(
    rows: torch.Tensor,
    table: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    slots: torch.Tensor,
    batch_size: int,
) -> None:
    """Stands in for a Triton helper: table[row, start:end] takes the next slots, row by row."""
    pieces = torch.split(slots, (ends - starts).tolist())
    for row, start, piece in zip(rows.tolist(), starts.tolist(), pieces, strict=True):
        table[row, start : start + len(piece)] = piece
