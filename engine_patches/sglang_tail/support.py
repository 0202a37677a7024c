"""The engines on which the plugin stays off, and the times at which it runs no pass."""

from typing import Any

from sglang.srt.environ import envs

from .. import sglang_support

# Each keeps state beside the plain KV pool, or needs all replicas to step together.
_FLAGS = (
    "enable_encoder_swa_bounded_replay",
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_hisparse",
    "enable_lmcache",
    "enable_lora",
    "enable_prefill_cp",
    "enable_two_batch_overlap",
    "enable_unified_cache_external_linker",
    "enable_unified_memory",
    "radix_cache_backend",
    "speculative_algorithm",
)


def obstacles(scheduler: Any) -> list[str]:
    settings = scheduler.server_args.resolved_dict()
    runner, table = scheduler.tp_worker.model_runner, scheduler.req_to_token_pool
    found = sglang_support.unsupported(settings)
    found += ["--" + name.replace("_", "-") for name in _FLAGS if settings.get(name)]
    others = {
        "--dp-size above 1": (settings.get("dp_size") or 1) > 1,
        "--dcp-size above 1": (settings.get("dcp_size") or 1) > 1,
        "--max-running-requests 1": table.size < 2,
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
        "sharded KV or experts": scheduler.kv_shard_widening > 1 or scheduler.require_mlp_sync,
        "a sliding-window KV pool": scheduler.is_hybrid_swa,
        "recurrent state": scheduler.is_hybrid_ssm,
        "a second cache for each request": table._aux_cache is not None,
        "n-gram embeddings": runner.ngram_embedding_manager.enabled,
        "encoder-decoder models": scheduler.model_config.is_encoder_decoder,
        "models that do not generate": not scheduler.is_generation,
    }
    return found + [name for name, present in others.items() if present]


def suspended(scheduler: Any) -> bool:
    """Paused, offloaded, or in the middle of a weight update."""
    weights = scheduler.weight_updater
    return bool(scheduler._engine_paused or weights.offload_tags or weights._session is not None)
