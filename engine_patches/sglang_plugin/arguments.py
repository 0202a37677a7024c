"""The server's arguments under SPECTRE: what is refused, what stays stock's, and what is set."""

import logging
import os
from collections.abc import Callable
from typing import Any

from .. import sglang_support
from ..protocol import TARGET_VARIABLE, target_is_asked_for
from ..target.widths import DEFAULT_WIDTH, MAX_WIDTH
from . import stacked_arguments

logger = logging.getLogger(__name__)

NAME = "SPECTRE"
RECURRENT_WIDTH = 4  # each row of a step keeps a whole recurrent state
ONE_WIDTH_REQUESTS = 48  # SGLang's limit under its own algorithms

# SGLang's steps that choose graph sizes, the attention back end and the page size.
_STOCK_STEPS = (
    "handle_gpu_memory_settings",
    "handle_model_specific_adjustments",
    "handle_attention_backend_compatibility",
)
# Under DP attention, these skip the gather that agrees on a width, or verify beside a prefill.
_DP_VARIABLES = ("SGLANG_SCHEDULER_SKIP_ALL_GATHER", "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION")
_HIDDEN = ("speculative_algorithm", "speculative_eagle_topk")


class _Settings(dict[str, Any]):
    def __init__(self, args: Any) -> None:
        self._args = args

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._args, name, default)


def register() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    for step in _STOCK_STEPS:
        register_resolution_hook(step)(_as_stock)
    register_resolution_hook("handle_platform_defaults")(_check_hooks)
    register_resolution_hook("handle_speculative_decoding")(_look_at_model)
    register_resolution_hook("handle_deprecated_dp_attention")(_choose_by_default)  # the first
    if asked_by_variable():
        register_resolution_hook("handle_speculative_decoding")(_stack)
        stacked_arguments.register()


def asked_by_variable() -> bool:
    return os.environ.get(TARGET_VARIABLE) == "1"


def _choose_by_default(args: Any, step: Callable[[Any], None]) -> None:
    """A misspelt value is refused here, since SGLang only logs what a plugin's entry raises."""
    from sglang.srt.arg_groups.overrides import declare_resolution

    if target_is_asked_for() and args.speculative_algorithm is None:
        declare_resolution(args, NAME, speculative_algorithm=NAME)
    step(args)


def _stack(args: Any, step: Callable[[Any], None]) -> None:
    """On top of another algorithm, whose own step settles its flags."""
    step(args)
    if not _chosen(args):
        from . import hooks, stacked_hooks

        _refuse_unsupported(args)
        hooks.install_frontend()
        stacked_hooks.install_frontend()


def _chosen(args: Any) -> bool:
    if args.speculative_algorithm is None:
        return asked_by_variable()
    return str(args.speculative_algorithm).upper() == NAME


def _check_hooks(args: Any, step: Callable[[Any], None]) -> None:
    """Before any of our other steps."""
    step(args)
    if _chosen(args) or asked_by_variable():
        from . import hooks

        hooks.check()


def _as_stock(args: Any, step: Callable[[Any], None]) -> None:
    """Runs a step as if nothing speculated. `sglang_support` has the refusals that this skips."""
    if not _chosen(args):
        return step(args)
    from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

    given = {name: getattr(resolving_view(args), name) for name in _HIDDEN}
    declare_resolution(args, NAME, **dict.fromkeys(_HIDDEN))
    step(args)
    declare_resolution(args, NAME, **given)


def _look_at_model(args: Any, step: Callable[[Any], None]) -> None:
    """`settle` is given only the flags, so what depends on the model is done here."""
    if _chosen(args):
        from sglang.srt.arg_groups.overrides import (
            declare_resolution,
            model_config_of,
            resolving_view,
        )
        from sglang.srt.configs.hybrid_arch import mambaish_config

        flags, model = resolving_view(args), model_config_of(args)
        _refuse_unsupported(args)
        if flags.speculative_num_draft_tokens is None and mambaish_config(model) is not None:
            declare_resolution(args, NAME, speculative_num_draft_tokens=RECURRENT_WIDTH)
    step(args)


def _refuse_unsupported(args: Any) -> None:
    from sglang.srt.arg_groups.overrides import model_config_of, resolving_view

    flags, model = resolving_view(args), model_config_of(args)
    refused = sglang_support.unsupported(_Settings(flags), model.hf_config.architectures)
    if not _chosen(args):
        refused += sglang_support.unstackable(_Settings(flags))
        widths = args.speculative_num_draft_tokens, flags.speculative_num_draft_tokens
        if any((width or 0) > MAX_WIDTH for width in widths):
            refused.append(f"--speculative-num-draft-tokens above {MAX_WIDTH}")
    variables = ["SGLANG_RUST_SERVER", *(_DP_VARIABLES if flags.attn_dp_size > 1 else ())]
    refused += [
        name for name in variables if os.environ.get(name, "").lower() in ("1", "true", "yes", "y")
    ]
    if refused:
        raise ValueError(f"SPECTRE does not work with {', '.join(refused)}")


def settle(args: Any) -> None:
    """Leaves the limit on running requests alone where it can, unlike NGRAM's handler."""
    width = args.speculative_num_draft_tokens
    if width is None:
        width = DEFAULT_WIDTH
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"SPECTRE needs --speculative-num-draft-tokens from 2 to {MAX_WIDTH}")
    settings = [
        ("speculative_num_draft_tokens", width, "the widest step"),
        ("speculative_num_steps", width - 1, "the longest draft"),
        ("speculative_eagle_topk", 1, "drafts are chains"),
        ("enable_mixed_chunk", False, "SGLang cannot verify inside a prefill"),
    ]
    replays = args.enable_linear_replayssm or args.enable_linear_replayssm_spec
    if (replays or args.enable_hisparse) and args.max_running_requests is None:
        settings.append(("max_running_requests", ONE_WIDTH_REQUESTS, "every step is the widest"))
    for name, value, reason in settings:
        if getattr(args, name) != value:
            logger.warning("SPECTRE sets --%s to %s: %s", name.replace("_", "-"), value, reason)
            setattr(args, name, value)
