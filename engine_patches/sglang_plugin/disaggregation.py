"""The plugin on a prefill server or a decode server.

A prefill server only draws each answer's first token, with the plugin's sampler. A decode server
has the links, and does for a request that it is handed what one engine does around its prefill.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.managers.overlap_utils import RelayPayload
from sglang.srt.runtime_context import get_disagg, get_spec
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from ..sglang_patching import after, around
from ..target.draft_table import DraftTable
from ..target.drafts import Checked, Ints
from .scheduling import PROCESSED, SchedulerHook
from .verifier import Launched

PREALLOCATE = "disaggregation.decode:DecodePreallocQueue.pop_preallocated"
JOIN = "managers.schedule_batch:ScheduleBatch.process_prebuilt"
RETRACT_IF_FULL = "managers.scheduler:Scheduler.update_running_batch"

POLL_SECONDS = 0.002  # between two looks at the transfers, during a wait for drafts


def hook_for(scheduler: Any) -> SchedulerHook:
    hooks = {"prefill": PrefillHook, "decode": DecodeHook}
    return hooks.get(get_disagg().disaggregation_mode, SchedulerHook)(scheduler)


class PrefillHook(SchedulerHook):
    """It announces no sequence, even to a gateway that links to it."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        self._table = None


class DecodeHook(SchedulerHook):
    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        after(PREALLOCATE, self._preallocated)
        after(JOIN, self._joined)
        if scheduler.enable_overlap and mambaish_config(scheduler.model_config) is not None:
            around(RETRACT_IF_FULL, self._settle_before_retracting)

    def _preallocated(self, queued: tuple[list[Any], list[Any]], *_: Any, **__: Any) -> None:
        """The prefill server starts on these now, so that the drafter's prefill runs beside it."""
        reqs = [decode_req.req for decode_req in queued[0]]
        reqs = [req for req in reqs if req.kv.holds_kv and not (req.output_ids or req.is_retracted)]
        if reqs:
            self._begin(reqs, np.array([len(req.origin_input_ids) for req in reqs]), drawn=False)

    def _joined(self, _: None, batch: Any, *__: Any) -> None:
        """These are in the next step. Their KV has come, or is restored after a retraction."""
        slots = self._begin(batch.reqs, batch.seq_lens_cpu.numpy(), drawn=True)
        if plan := self._verifier.plan:  # it was made without their last tokens
            others = plan.slots[~np.isin(plan.slots, slots)]
            self._verifier.plan = plan.for_batch(others) if len(others) else None
        if self._scheduler.running_batch.is_empty():
            self._timer.restart(time.monotonic())
        if table := self._table:
            self._report_first_tokens(table, slots)

    def _begin(self, reqs: Sequence[Any], seq_lens: Ints, drawn: bool) -> Ints:
        scheduler = self._scheduler
        slots = np.array([req.kv.req_pool_idx for req in reqs], np.int64)
        # The step in flight may still use the token counts that these requests are given.
        with scheduler.forward_stream_ctx if scheduler.enable_overlap else contextlib.nullcontext():
            self._verifier.begin(reqs, slots, seq_lens, drawn)
        return slots

    def _report_first_tokens(self, table: DraftTable, slots: Ints) -> None:
        """For the sequences that were announced before their transfer."""
        early = [s for s in slots.tolist() if s in table.requests and not table.requests[s].output]
        if early:
            tokens = np.array([self._reqs[slot].output_ids for slot in early], np.int64)
            counts = np.ones(len(early), np.int64)
            self.committed(np.array(early), tokens, counts, Checked(np.zeros_like(counts)), None)

    def _settle_before_retracting(
        self, update: Callable[[Any, Any], Any], scheduler: Any, batch: Any
    ) -> Any:
        """SGLang saves a retracted request's recurrent state, and drops the tokens of the step in
        flight, which that state has already taken."""
        if self._verifier.in_flight:
            batch.filter_batch()
            if not (batch.is_empty() or batch.check_decode_mem()):
                scheduler.process_batch_result(*scheduler.result_queue.popleft())
                scheduler.result_queue.append(PROCESSED)
        return update(scheduler, batch)

    def _decodes_next(self) -> bool:
        return not (self._scheduler._engine_paused or self._can_admit())

    def timeout(self, table: DraftTable, running: Launched | None) -> float:
        """The end of a transfer sends no message that would end the wait."""
        seconds = super().timeout(table, running)
        if seconds > 0 and self._scheduler.disagg_decode_transfer_queue.queue:
            return 0.0 if self._can_admit() else min(seconds, POLL_SECONDS)
        return seconds

    def _can_admit(self) -> bool:
        """Whether a new request would get further if the scheduler's loop went on."""
        scheduler = self._scheduler
        prealloc_queue = scheduler.disagg_decode_prealloc_queue
        transfer_queue = scheduler.disagg_decode_transfer_queue
        has_room = len(scheduler.running_batch.reqs) < scheduler.max_running_requests
        if scheduler.waiting_queue and has_room:
            return True
        if prealloc_queue.retracted_queue:  # nothing else moves until they have room
            return False
        return any(not decode_req.waiting_for_input for decode_req in prealloc_queue.queue) or any(
            decode_req.kv_receiver.poll() == KVPoll.Success for decode_req in transfer_queue.queue
        )


def first_input(batch: Any, last_tokens: torch.Tensor, future_map: Any) -> Any:
    """What a prefill under SPECTRE leaves for the next step, for requests that had none here."""
    widest = get_spec().speculative_num_draft_tokens
    runs = NgramVerifyInput(
        draft_token_num=widest,
        new_seq_lens=batch.seq_lens,
        accept_tokens=last_tokens.repeat_interleave(widest),
        accept_lens=torch.ones_like(last_tokens, dtype=torch.int32),
    )
    if batch.enable_overlap:
        runs.future_indices = batch.req_pool_indices
        future_map.publish(batch.req_pool_indices, batch.seq_lens)
        future_map.stash(batch.req_pool_indices, RelayPayload.from_ngram(runs))
    return runs
