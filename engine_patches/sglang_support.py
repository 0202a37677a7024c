"""What the target's plugin refuses. It imports no SGLang, for `spectre check`."""

from collections.abc import Collection, Mapping
from typing import Any

# SGLang runs these only under some of its own algorithms.
_MODELS = {
    "DeepseekV4ForCausalLM": "DeepSeek V4 and V4.1",
    "IQuestQ1ForCausalLM": "IQuest Q1",
    "Qwen4ExpForConditionalGeneration": "Qwen4",
}
STACKABLE = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
MASKED_BACKENDS = ("aiter", "wave")  # the others verify a chain with their causal kernels
_BACKENDS = ("flex_attention", "hpc_ops")


def unsupported(settings: Mapping[str, Any], architectures: Collection[str] = ()) -> list[str]:
    """What the plugin refuses to start with, given /server_info and /model_info's architectures."""

    def over_one(name: str) -> bool:
        return (settings.get(name) or 1) > 1

    backends = [
        settings.get(f"{phase}_attention_backend") or settings.get("attention_backend")
        for phase in ("prefill", "decode")
    ]
    faults = {
        "--pp-size above 1": over_one("pp_size"),
        "--tokenizer-worker-num above 1": over_one("tokenizer_worker_num"),
        "--dcp-size above 1": over_one("dcp_size"),
        "--dwdp-size above 1": over_one("dwdp_size"),
        "--startup-weight-load-mode overlap": settings.get("startup_weight_load_mode") == "overlap",
        "--weight-cache-mode": settings.get("weight_cache_mode") not in (None, "off"),
        # Their graphs for verify steps attend past the model's chunk.
        "Llama 4 on FlashAttention": (
            "Llama4ForConditionalGeneration" in architectures and bool({"fa3", "fa4"} & {*backends})
        ),
        "MiniMax M3.1 in NVFP4": settings.get("quantization") == "minimax_m3_nvfp4",
        "--kv-cache-dtype nvfp4 on trtllm_mha": (
            settings.get("kv_cache_dtype") == "nvfp4" and backends[0] == "trtllm_mha"
        ),
    }
    for name in (
        "dllm_algorithm",
        "enable_deterministic_inference",
        "enable_kv_cache_sharding",
        "enable_layernorm_sp",
        "enable_paged_experts",
        "enable_pdmux",
        "enable_two_batch_overlap",
        "enable_unified_memory",
        "enable_watermark",
        "is_embedding",
        "skip_tokenizer_init",
        "speculative_adaptive",
    ):
        faults["--" + name.replace("_", "-")] = bool(settings.get(name))
    for name in _BACKENDS:
        faults[f"--attention-backend {name}"] = name in backends
    if over_one("attn_dp_size") or settings.get("enable_dp_attention"):
        faults |= _under_dp_attention(settings, backends)
    found = [flag for flag, present in faults.items() if present]
    return found + [_MODELS[name] for name in architectures if name in _MODELS]


def _under_dp_attention(settings: Mapping[str, Any], backends: list[Any]) -> dict[str, bool]:
    # Groups that join later would have no links.
    faults = {"--elastic-ep-backend": settings.get("elastic_ep_backend") not in (None, "none")}
    if str(settings.get("speculative_algorithm")).upper() not in STACKABLE:
        # Their buffers limit a step's rows, and the plugin knows only DeepEP's limit.
        exchange = settings.get("moe_a2a_backend")
        faults[f"--moe-a2a-backend {exchange}"] = exchange not in (None, "none", "deepep")
        # Its routing between the groups is laid out for one width.
        faults["LoRA"] = bool(settings.get("enable_lora") or settings.get("lora_paths"))
        for name in MASKED_BACKENDS:  # the plugin's mask leaves out the rows that pad a batch
            faults[f"--attention-backend {name}"] = name in backends
    return {f"{name} under DP attention": present for name, present in faults.items()}


def unstackable(settings: Mapping[str, Any]) -> list[str]:
    """What else it refuses on top of the server's own speculation."""
    algorithm = str(settings.get("speculative_algorithm")).upper()
    if algorithm not in STACKABLE:
        return [f"--speculative-algorithm {algorithm} (it stacks on {', '.join(STACKABLE)})"]
    faults = {
        "--speculative-eagle-topk above 1": (settings.get("speculative_eagle_topk") or 1) > 1,
        # SGLang transfers no state for that drafter, and its decode server fails without it.
        "--disaggregation-mode with STANDALONE": (
            algorithm == "STANDALONE" and settings.get("disaggregation_mode") not in (None, "null")
        ),
        "--speculative-num-steps 0": settings.get("speculative_num_steps") == 0,
    }
    for name in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
        faults[f"--{name.replace('_', '-')} below 1"] = settings.get(name) not in (None, 1)
    for name in (
        "enable_mixed_chunk",
        "enable_multi_layer_eagle",
        "speculative_use_block_verification",
        "speculative_use_rejection_sampling",
    ):
        faults["--" + name.replace("_", "-")] = bool(settings.get(name))
    return [flag for flag, present in faults.items() if present]
