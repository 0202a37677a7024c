"""Prefill/decode disaggregation on a CPU. Mooncake transfers the KV, over TCP."""

import functools
import time
from typing import Any

from ..sglang_patching import after

POLL_SECONDS = 0.001


def set_defaults(args: Any) -> None:
    """While the server's arguments are resolved."""
    if args.disaggregation_mode == "decode" and not args.disaggregation_decode_retraction_backup:
        args.disaggregation_decode_retraction_backup = "cpu_tensor"  # a host pool needs CUDA


@functools.cache
def install() -> None:
    """In a scheduler, once a model is loaded. A head is a second model."""
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_disagg

    if get_disagg().disaggregation_mode == "null":
        return
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    # Both would record CUDA events.
    MooncakeKVSender.supports_host_tensor_indices = False
    envs.SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX.set(False)
    after("managers.scheduler:Scheduler.on_idle", _pause)


def _pause(_: None, scheduler: Any) -> None:
    """A scheduler that polls for a transfer would take a core from the server that makes it."""
    if not scheduler.is_fully_idle():
        time.sleep(POLL_SECONDS)
