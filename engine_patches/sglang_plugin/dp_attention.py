"""The width of a step under DP attention, where all groups run one forward pass together.

SGLang gathers a row of numbers from each rank before every step. A group's vote is two more
columns of that row, so it costs no further collective, and all ranks read the same votes.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from ..sglang_patching import START_SCHEDULER, after, around
from . import dp_routing
from .verifier import Verifier

_MODULE = "managers.scheduler_components.dp_attn"

SYNC = f"{_MODULE}:SchedulerDPAttnAdapter.prepare_mlp_sync_batch"
OWN_ROW = f"{_MODULE}:MLPSyncBatchInfo._get_local_tensor"
ABSENT_ROW = f"{_MODULE}:MLPSyncBatchInfo._get_fallback_tensor"
GATHER = f"{_MODULE}:MLPSyncBatchInfo.all_gather"


class WidthVote:
    """A vote is the width that a group wants, and the widest that it can take."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._vote = self._abstention = verifier.graphs.widths[0], verifier.widest

    def sync(self, sync: Callable[[Any, Any], Any], adapter: Any, batch: Any) -> Any:
        """Wraps the gather. The last one before a step is given that step's batch, if any."""
        decodes = batch is not None and batch.forward_mode.is_decode()
        self._vote = self._verifier.vote(batch) if decodes else self._abstention
        began = time.monotonic()
        synced = sync(adapter, batch)
        self._verifier.hook.blocked(time.monotonic() - began)  # by groups that listened for longer
        return synced

    def own_row(self, row: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        return _extended(self._vote, row, *args, **options)

    def absent_row(self, row: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        return _extended(self._abstention, row, *args, **options)

    def count(self, _: None, sync_info: Any, **__: Any) -> None:
        wanted, widest = sync_info.tp0_info_cpu[:, -2:].T.tolist()
        self._verifier.agreed_width = min(max(wanted), *widest)


def _extended(vote: tuple[int, int], row: Callable[..., Tensor], info: Any, device: Any) -> Tensor:
    """On the host first, so that it is still one upload."""
    return torch.cat((row(info, "cpu"), torch.tensor(vote))).to(device)


def install() -> None:
    """In a scheduler, with the plugin's other hooks."""
    if get_parallel().attn_dp_enabled:
        dp_routing.install_scheduler()
        after(START_SCHEDULER, _attach)


def _attach(_: None, scheduler: Any) -> None:
    vote = WidthVote(scheduler.draft_worker.verifier)
    around(SYNC, vote.sync)
    around(OWN_ROW, vote.own_row)
    around(ABSENT_ROW, vote.absent_row)
    after(GATHER, vote.count)
