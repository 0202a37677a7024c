"""Carries a request's tag from HTTP to the scheduler, and says what a gateway is told of it."""

import secrets
from collections.abc import Callable
from typing import Any

from ..protocol import NOISE_SUFFIX, Sampling
from ..target.draft_table import TrackedRequest, salt_for
from ..target.endpoint import current_tag

# In `extra_args`, which a request's samples inherit: the tag, and whether the seed is ours.
NOTE = "__spectre__"
SEED_BITS = 62  # vLLM adds a sample's index to it, and stores an int64
MAX_TOP_K = 1 << 30  # vLLM takes any, and one beyond the link's integers would end the link


def attach_tag(assign_id: Callable[[Any], None], core_request: Any) -> None:
    """Wraps the last step of every request in the API server."""
    params, tag = core_request.sampling_params, current_tag.get()
    # A client's own note, from `vllm_xargs`, is overwritten.
    if params is not None and (tag or NOTE in (params.extra_args or ())):
        # Any seed takes its whole batch off FlashInfer's sampler, so stock tails' targets set none.
        own_seed = tag.endswith(NOISE_SUFFIX) and params.temperature > 0 and params.seed is None
        if own_seed:
            params.seed = secrets.randbits(SEED_BITS)
        params.extra_args = {**(params.extra_args or {}), NOTE: (tag, own_seed)}
    assign_id(core_request)


def tracked(request: Any, model_config: Any) -> TrackedRequest | None:
    """None for a request that takes no drafts from a gateway."""
    params = request.sampling_params
    tag, own_seed = (params and (params.extra_args or {}).get(NOTE)) or ("", False)
    # A prompt of embeddings has no ids, and a streamed one is still growing.
    if not tag or request.prompt_embeds is not None or request.resumable:
        return None
    adapter = request.lora_request and request.lora_request.lora_name
    return TrackedRequest(
        tag=tag,
        prompt=request.prompt_token_ids,
        output=list(request.output_token_ids),
        sampling=_sampling(request, own_seed and not model_config.use_fp64_gumbel),
        cache_salt=salt_for(request.cache_salt, adapter),
    )


def _sampling(request: Any, shares_noise: bool) -> Sampling:
    """vLLM's noise would give a client's seed away, so only a seed of our own is shared."""
    params = request.sampling_params
    common = params.temperature, request.max_tokens, request.use_structured_output
    if not shares_noise:
        return Sampling(*common)
    return Sampling(
        *common,
        vllm_noise=(params.seed, len(request.prompt_token_ids) - 1),
        top_k=min(max(params.top_k, 0), MAX_TOP_K),
        top_p=params.top_p,
        min_p=params.min_p,
    )
