"""What the plugin refuses at start, by name."""

from typing import Any

from vllm import envs

from ..protocol import TARGET_VARIABLE
from ..target.widths import MAX_WIDTH

STACKABLE = ("eagle", "eagle3", "mtp", "draft_model", "ngram", "ngram_gpu")


def is_recurrent(model_config: Any) -> bool:
    return bool(model_config.is_hybrid or model_config.is_attention_free)


def has_sparse_index(model_config: Any) -> bool:
    return hasattr(model_config.hf_text_config, "index_topk")


def needs_exact_lengths(model_config: Any) -> bool:
    """Whether attention may take a request's length from the host.

    Several MLA back ends run drafts of unequal lengths as prefills, which do. Behind a step in
    flight, that length counts the step's rejected drafts.
    """
    return bool(model_config.use_mla)


def refuse_model(model_config: Any, parallel_config: Any) -> None:
    _refuse(
        {
            "a model that generates no text": model_config.runner_type != "generate",
            "an encoder-decoder model": model_config.is_encoder_decoder,
            "a diffusion model": model_config.is_diffusion,
            "--skip-tokenizer-init": model_config.skip_tokenizer_init,
            "--enable-trace-replay": model_config.enable_trace_replay,
            "dual batch overlap": parallel_config.use_ubatching,
        }
    )


def refuse_speculation(speculative_config: Any, model_config: Any, has_local: bool) -> None:
    """As the operator gave it."""
    method, rule = speculative_config.method, speculative_config.rejection_sample_method
    _refuse(
        {
            f"the speculative method {method}": method not in STACKABLE,
            # A draft token is kept only if it equals the target's own, which accepts fewer.
            f"rejection_sample_method {rule}": rule != "standard",
            "draft_sample_method probabilistic": speculative_config.draft_sample_method != "greedy",
            "enable_adaptive_verification": speculative_config.enable_adaptive_verification,
            "num_speculative_tokens_per_batch_size": (
                speculative_config.uses_dynamic_speculative_decoding()
            ),
            f"num_speculative_tokens above {MAX_WIDTH - 1}": (
                speculative_config.num_speculative_tokens >= MAX_WIDTH
            ),
            # Such a model has graphs for one width only, so steps without drafts would have none.
            "recurrent state and no --speculative-config": (
                is_recurrent(model_config) and not has_local
            ),
            # Its indexer would take a slower path for every step.
            "a sparse index and no --speculative-config": (
                has_sparse_index(model_config) and not has_local
            ),
        }
    )


def refuse_unsupported(config: Any) -> None:
    parallel_config = config.parallel_config
    _refuse(
        {
            "the V1 model runner": not config.use_v2_model_runner,
            "pipeline parallelism": parallel_config.pipeline_parallel_size > 1,
            "prefill context parallelism": parallel_config.prefill_context_parallel_size > 1,
            "--enable-batch-sharded-sampling": parallel_config.enable_batch_sharded_sampling,
            "--enable-elastic-ep": parallel_config.enable_elastic_ep,
            "watermarking": config.watermark_config is not None,
            "the lm-format-enforcer back end": (
                config.structured_outputs_config.backend == "lm-format-enforcer"
            ),
            "VLLM_USE_RUST_FRONTEND": envs.VLLM_USE_RUST_FRONTEND,
        }
    )


def refuse_sampler(own_sampler: bool, processors: list[object], has_local: bool) -> None:
    """In a worker, which is the first to know."""
    modules = (type(processor).__module__ for processor in processors)
    _refuse(
        {
            "a model that has a sampler of its own": own_sampler,
            # One that is written for plain decoding would get rows of rejected drafts.
            "a custom logits processor and no --speculative-config": (
                not has_local and not all(name.startswith("vllm.") for name in modules)
            ),
        }
    )


def _refuse(faults: dict[str, Any]) -> None:
    if found := [name for name, applies in faults.items() if applies]:
        raise ValueError(
            f"SPECTRE does not work with {', or with '.join(found)}."
            f" Change that, or start without {TARGET_VARIABLE}."
        )
