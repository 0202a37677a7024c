"""SPECTRE as an SGLang speculative algorithm, and the server settings that go with it."""

import logging
import os
from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from .. import sglang_support

logger = logging.getLogger(__name__)

DEFAULT_WIDTH = 8
MAX_WIDTH = 64


class Spectre(CustomSpecAlgo):  # type: ignore[misc]
    """To the scheduler this is NGRAM: drafts are bare tokens, with no KV of their own."""

    def is_ngram(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(SpeculativeAlgorithm.NGRAM, name)

    def handle_server_args(self, args: Any) -> None:
        from . import hooks

        hooks.check()
        settle_settings(args)
        hooks.install_frontend()


class _Settings(dict[str, Any]):
    def __init__(self, args: Any) -> None:
        self._args = args

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._args, name, default)


def settle_settings(args: Any) -> None:
    """Leaves the limits on running requests and the KV pool alone, unlike NGRAM's handler."""
    refused = sglang_support.unsupported(_Settings(args))
    if os.environ.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y"):
        refused.append("SGLANG_RUST_SERVER")
    if refused:
        raise ValueError(f"SPECTRE does not work with {', '.join(refused)}")
    width = args.speculative_num_draft_tokens
    if width is None:
        width = DEFAULT_WIDTH
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"SPECTRE needs --speculative-num-draft-tokens from 2 to {MAX_WIDTH}")
    for name, value, reason in (
        ("speculative_num_draft_tokens", width, "the widest step"),
        ("speculative_num_steps", width - 1, "the longest draft"),
        ("speculative_eagle_topk", 1, "drafts are chains"),
        ("enable_mixed_chunk", False, "SGLang cannot verify inside a prefill"),
    ):
        if getattr(args, name) != value:
            logger.warning("SPECTRE sets --%s to %s: %s", name.replace("_", "-"), value, reason)
            setattr(args, name, value)


def _worker_class(server_args: Any) -> type:
    from . import hooks
    from .worker import SpectreWorker

    hooks.install_scheduler()
    return SpectreWorker


def register() -> None:
    SpeculativeAlgorithm.register("SPECTRE", supports_overlap=True, spec_class=Spectre)(
        _worker_class
    )
    # Here, because the data-parallel controller relays these messages and runs no other code of
    # ours. It only widens the set of types that SGLang's MessagePack decoder accepts.
    from sglang.srt.managers.io_struct import hook_custom_types

    from . import ipc

    hook_custom_types(*ipc.TYPES)
