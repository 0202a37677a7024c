"""The server's arguments where it runs its own drafter: they stay as they are, or are refused."""

import logging
from collections.abc import Callable
from typing import Any

from ..sglang_patching import around
from ..sglang_support import STACKABLE
from ..target.widths import STACKED_WIDTHS

logger = logging.getLogger(__name__)

WIDEST = "speculative.spec_info:SpeculativeAlgorithm.resolve_max_speculative_num_draft_tokens"
DEFAULT_DRAFTS = "arg_groups.speculative_hook:_auto_choose_speculative_params"

DEFAULT_CHAIN = 3, 1, 4  # steps, top-k and draft tokens: SGLang's default for most models


def register() -> None:
    around(WIDEST, _widest)
    around(DEFAULT_DRAFTS, _chain_by_default)


def _chain_by_default(choose: Callable[..., tuple[int, ...]], *args: Any) -> tuple[int, ...]:
    if (chosen := choose(*args))[1] == 1:
        return chosen
    logger.warning(
        "SPECTRE sets --speculative-num-steps %d --speculative-eagle-topk %d: drafts are chains,"
        " and SGLang's default for this model is a tree",
        *DEFAULT_CHAIN[:2],
    )
    return DEFAULT_CHAIN


def _widest(resolve: Callable[..., int | None], algorithm: Any, args: Any) -> int | None:
    """SGLang sizes its pools for this width.

    It resets --speculative-num-draft-tokens to a chain's length, so the flag is free to mean what
    it does under SPECTRE. A value that SGLang would have kept asks for nothing.
    """
    own, given = resolve(algorithm, args), args.speculative_num_draft_tokens
    if own is None or _one_width(args):
        return own
    return int(given) if given and given > own else max(own, *STACKED_WIDTHS)


def _one_width(args: Any) -> bool:
    """Whether SGLang lays out some state for the local drafts' width alone."""
    from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
    from sglang.srt.configs.hybrid_arch import mambaish_config

    flags, model = resolving_view(args), model_config_of(args)
    return bool(
        str(flags.speculative_algorithm).upper() not in STACKABLE
        or mambaish_config(model) is not None
        or flags.enable_lora
        or flags.lora_paths
        or flags.enable_hisparse
        or flags.moe_a2a_backend not in ("none", "deepep")
        or flags.speculative_moe_a2a_backend not in (None, "none", flags.moe_a2a_backend)
        or getattr(model.hf_text_config, "index_kpool", 1) > 1
        or getattr(model.hf_text_config, "index_share_for_mtp_iteration", False)
    )
