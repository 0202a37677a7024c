"""Gives vLLM a speculative config with room for a gateway's drafts.

`num_speculative_tokens` sizes vLLM's buffers, so it is set to the longest draft. vLLM's schedule by
batch size then holds the local drafter to its own length, which is 0 where there is none.
"""

from collections.abc import Callable
from typing import Any

from ..target.widths import DEFAULT_WIDTH
from . import support
from .widths import SETUP, Setup


def with_room_for_drafts(
    create: Callable[..., Any], args: Any, target_model_config: Any, target_parallel_config: Any
) -> Any:
    """Wraps the making of the speculative config."""
    model_config, parallel_config = target_model_config, target_parallel_config
    support.refuse_model(model_config, parallel_config)
    given = args.speculative_config or {}
    has_local = bool(args.spec_method or args.spec_model or {"method", "model"} & given.keys())
    # `ngram` only turns speculation on: it needs no weights, and the worker never runs it.
    stand_in: dict[str, Any] = {} if has_local else {"method": "ngram"}
    if not (has_local or args.spec_tokens):
        stand_in["num_speculative_tokens"] = DEFAULT_WIDTH - 1
    args.speculative_config = stand_in | given
    speculative_config = create(args, model_config, parallel_config)
    args.speculative_config = given or None
    support.refuse_speculation(speculative_config, model_config, has_local)

    local_length = speculative_config.num_speculative_tokens if has_local else 0
    lockstep = parallel_config.data_parallel_size > 1 and model_config.is_moe
    # vLLM's idle ranks would draft the whole width, and its check of LoRA's token budget count it.
    if has_local and not (lockstep or args.enable_lora):
        _widen(speculative_config, model_config)
    speculative_config.num_speculative_tokens_per_batch_size = [(1, 1, local_length)]
    setup = Setup(local_length, parallel_config.data_parallel_size, lockstep)
    args.additional_config = {**args.additional_config, SETUP: list(setup)}
    return speculative_config


def _widen(speculative_config: Any, model_config: Any) -> None:
    """Not where recurrent states, a sparse index or an MTP head's layers are laid out by length."""
    layers = getattr(model_config.hf_text_config, "num_nextn_predict_layers", None) or 1
    by_layer = speculative_config.method == "mtp" and layers > 1
    if not (
        support.is_recurrent(model_config)
        or support.has_sparse_index(model_config)
        or by_layer
        or speculative_config.use_multi_module_mtp()
    ):
        length = max(speculative_config.num_speculative_tokens, DEFAULT_WIDTH - 1)
        speculative_config.num_speculative_tokens = length
