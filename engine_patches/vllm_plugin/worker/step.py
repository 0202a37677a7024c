"""Puts a step's drafts into the model runner's buffer, lined up against what the device knows."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...target.drafts import Ints, Plan
from ...target.links import log_fault
from ...verify.line_up import line_up, steps
from ...verify.stack import stack
from ...verify.transfer import record_event, to_device
from .. import ipc
from ..widths import Widths
from .sampler import KeepEqual


class Step:
    def __init__(self, widths: Widths) -> None:
        self._local_length = widths.narrowest - 1
        self._input: ipc.StepInput | None = None
        self._execute_seconds, self._late = 0.0, False
        self._ended: Any = None  # an event, after the last step
        self._chains: Ints | None = None
        self._fault = ""

    def attach(self, runner: Any) -> None:
        self._req_states = runner.req_states
        has_local = self._local_length > 0
        self._keep_equal = runner.rejection_sampler = KeepEqual.in_place_of(runner, has_local)
        if runner.speculative_config.uses_draft_model():  # which ignores the schedule
            runner.speculator.num_speculative_steps = self._local_length

    def execute(
        self, execute: Callable[..., Any], runner: Any, scheduled: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._input, started = getattr(scheduled, ipc.ATTRIBUTE, None), time.monotonic()
        self._chains = self._keep_equal.lengths = None
        outcome = execute(runner, scheduled, *args, **kwargs)
        self._execute_seconds = time.monotonic() - started
        self._late = self._ended is None or bool(self._ended.query())
        return outcome

    def prepare(
        self, prepare: Callable[..., Any], runner: Any, scheduled: Any, batch_state: Any, *args: Any
    ) -> Any:
        """Wraps the making of the model's input, which copies the drafts from that buffer."""
        step = self._input if scheduled.scheduled_spec_decode_tokens else None
        drafts = self._req_states.draft_tokens
        if step:
            try:
                self._write_drafts(step, batch_state)
            except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise  # it may be this rank's alone, which would then verify other drafts
            except Exception as error:
                self._fault = log_fault(error)
                drafts.clamp_(min=0)  # the rows are scheduled, and any valid id is a harmless draft
        self._batch = batch = prepare(runner, scheduled, batch_state, *args)
        if step and step.plan and batch.has_structured_output_reqs:  # the scheduler fetches these
            chosen = drafts[batch.idx_mapping, : step.width - 1]
            runner.draft_tokens_handler.set_draft_tokens(batch, chosen)
        return batch

    def adapters(self, make: Callable[..., Any], *args: Any) -> Any:
        """vLLM names the output layer's adapter for each request, and reads it for each row."""
        by_request, *others = make(*args)
        return tuple(np.repeat(by_request, np.diff(self._batch.cu_num_logits_np))), *others

    def sample(self, sample: Callable[..., Any], runner: Any, *args: Any) -> Any:
        """vLLM hands the result on after its own copy to the host, which follows ours."""
        started = time.monotonic()  # with a grammar, the step before is read between the two calls
        pending = sample(runner, *args)
        self._ended = None
        if self._input and pending is not None:
            self._ended = record_event(runner.device)
            seconds = self._execute_seconds + time.monotonic() - started
            outcome = ipc.StepResult(self._chains, seconds, self._late, self._fault)
            setattr(pending.model_runner_output, ipc.ATTRIBUTE, outcome)
        return pending

    def _write_drafts(self, step: ipc.StepInput, batch_state: Any) -> None:
        drafts = self._req_states.draft_tokens
        rows = to_device(batch_state.idx_mapping_np, drafts.device)
        local = drafts[rows, : self._local_length].clamp_(min=0)  # -1 where drafting was skipped
        sources: list[Tensor] = []
        if step.plan is None:
            lengths = torch.full_like(rows, step.width)
        else:
            slots = np.array([step.slots.get(name, -1) for name in batch_state.req_ids])
            plan = step.plan.for_batch(slots)
            known = plan, step.width, *self._committed(plan, rows)
            chains, *sources = stack(*known, local) if self._local_length else (line_up(*known),)
            lengths = chains.lengths
            drafts[rows, : step.width - 1] = chains.tokens[:, 1:]
            self._keep_equal.lengths = lengths.new_ones(len(drafts)).index_put_((rows,), lengths)
        columns = torch.cat((local, lengths[:, None], *sources), 1)
        self._chains = columns.to("cpu", non_blocking=True).numpy()

    def _committed(self, plan: Plan, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each answer's length, and its tokens from where the host's knowledge ends."""
        req_states = self._req_states
        prompt_lengths, tokens = req_states.prompt_len.gpu[rows], req_states.all_token_ids.gpu
        first = prompt_lengths + to_device(plan.rows[:, 0].copy(), rows.device)
        places = first[:, None] + steps(plan.lag + 1, rows.device)
        unread = tokens[rows[:, None], places.clamp_(max=tokens.shape[1] - 1)]
        return (req_states.total_len.gpu[rows] - prompt_lengths).long(), unread.long()
