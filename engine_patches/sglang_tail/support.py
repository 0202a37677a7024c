"""The engines on which the plugin stays off, and the times at which it runs no pass."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

# Each keeps state beside the KV pool, needs all replicas to step together, or changes what a pass
# takes or gives. What the target's plugin refuses is another list.
_FLAGS = (
    "dllm_algorithm",
    "enable_decoder_swa_bounded_replay",
    "enable_deterministic_inference",
    "enable_dp_attention",
    "enable_encoder_swa_bounded_replay",
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_hisparse",
    "enable_lmcache",
    "enable_lora",
    "enable_pdmux",
    "enable_prefill_cp",
    "enable_two_batch_overlap",
    "enable_unified_cache_external_linker",
    "enable_unified_memory",
    "enable_watermark",
    "radix_cache_backend",
    "skip_tokenizer_init",
    "speculative_algorithm",
)
_AT_MOST_ONE = ("attn_dp_size", "dcp_size", "pp_size", "tokenizer_worker_num")


def obstacles(scheduler: Any) -> list[str]:
    settings = scheduler.server_args.resolved_dict()
    runner, table = scheduler.tp_worker.model_runner, scheduler.req_to_token_pool
    found = [_flag(name) for name in _FLAGS if settings.get(name)]
    found += [f"{_flag(name)} above 1" for name in _AT_MOST_ONE if (settings.get(name) or 1) > 1]
    others = {
        "--disaggregation-mode": settings.get("disaggregation_mode") not in (None, "null"),
        "--max-running-requests 1": table.size < 2,
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
        "sharded KV or experts": scheduler.kv_shard_widening > 1 or scheduler.require_mlp_sync,
        "recurrent state": scheduler.is_hybrid_ssm,
        "a second cache for each request": table._aux_cache is not None,
        "n-gram embeddings": runner.ngram_embedding_manager.enabled,
        "encoder-decoder models": scheduler.model_config.is_encoder_decoder,
        "models that do not generate": not scheduler.is_generation,
    }
    if scheduler.is_hybrid_swa:
        others |= _sliding_window_obstacles(scheduler.token_to_kv_pool_allocator)
    return found + [name for name, present in others.items() if present]


def _sliding_window_obstacles(allocator: Any) -> dict[str, bool]:
    kinds = type(allocator), type(allocator.get_kvcache())
    if kinds != (SWATokenToKVPoolAllocator, SWAKVPool) or allocator.swa_req_ring:
        return {"this model's kind of sliding-window KV pool": True}
    # A context may be half of the full pool, and is read with all of its slots in both pools.
    small = allocator.size_swa < allocator.size_full // 2
    return {"a sliding-window KV pool under half of the full one": small}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suspended(scheduler: Any) -> bool:
    """Paused, offloaded, or in the middle of a weight update."""
    weights = scheduler.weight_updater
    return bool(scheduler._engine_paused or weights.offload_tags or weights._session is not None)
