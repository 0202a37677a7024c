"""Carries a request's tag from HTTP to the scheduler, and says what a gateway is told of it."""

from collections.abc import Callable
from typing import Any

from ..protocol import Sampling
from ..target.draft_table import TrackedRequest, salt_for
from ..target.endpoint import current_tag

NOTE = "__spectre__"  # in `extra_args`, which each of a request's samples inherits


def attach_tag(assign_id: Callable[[Any], None], core_request: Any) -> None:
    """Wraps the last step of every request in the API server."""
    params, tag = core_request.sampling_params, current_tag.get()
    # A client's own note, from `vllm_xargs`, is overwritten.
    if params is not None and (tag or NOTE in (params.extra_args or ())):
        params.extra_args = {**(params.extra_args or {}), NOTE: tag}
    assign_id(core_request)


def tracked(request: Any) -> TrackedRequest | None:
    """None for a request that takes no drafts from a gateway."""
    params = request.sampling_params
    tag = params and (params.extra_args or {}).get(NOTE)
    # A prompt of embeddings has no ids, and a streamed one is still growing.
    if not tag or request.prompt_embeds is not None or request.resumable:
        return None
    adapter = request.lora_request and request.lora_request.lora_name
    return TrackedRequest(
        tag=tag,
        prompt=request.prompt_token_ids,
        output=list(request.output_token_ids),
        sampling=Sampling(params.temperature, request.max_tokens, request.use_structured_output),
        cache_salt=salt_for(request.cache_salt, adapter),
    )
