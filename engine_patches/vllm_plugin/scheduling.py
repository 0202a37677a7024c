"""Around vLLM's scheduler: makes room for drafts in a step, and reports what the step committed.

The scheduler gets only placeholders. The plan travels with its output, and each worker lines the
drafts up on the device, so all ranks verify the same.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..target.draft_table import DraftTable
from ..target.drafts import Checked, Ints, read_checked
from ..target.step_timer import StepTimer
from . import ipc, tagging
from .channel import Channel
from .widths import Widths

PLACEHOLDER = -1  # vLLM's, for a draft token that only the device knows


class Shape(NamedTuple):
    width: int  # the most tokens that it can commit for a request; 0 for an empty step
    prefills: bool


def shape_of(scheduled: Any) -> Shape:
    lengths = list(map(len, scheduled.scheduled_spec_decode_tokens.values()))
    batch = len(scheduled.num_scheduled_tokens)
    beyond_decodes = scheduled.total_num_scheduled_tokens - batch - sum(lengths)
    width = 1 + max(lengths, default=0) if batch else 0
    return Shape(width, bool(beyond_decodes or scheduled.scheduled_new_reqs))


class Steps:
    def __init__(
        self, scheduler: Any, widths: Widths, table: DraftTable, timer: StepTimer, channel: Channel
    ) -> None:
        self._scheduler, self._widths = scheduler, widths
        self._table, self._timer, self._channel = table, timer, channel
        self._slots: dict[str, int] = {}  # of the tracked requests, by id
        self._requests: dict[str, Any] = {}  # those, which vLLM forgets as they finish
        self._free = list(range(scheduler.scheduler_config.max_num_seqs))
        self._unadmitted = 0  # requests that a step without a prefill left waiting
        self._schedule_seconds = 0.0
        scheduler.dynamic_sd_lookup = None  # `schedule` stands in for it

    def running(self, scheduled: Any) -> None:
        """Tells the table of the step in flight, or that there is none."""
        names = scheduled.num_scheduled_tokens if scheduled else ()
        slots = np.array([self._slots[name] for name in names if name in self._slots], np.int64)
        self._table.running(slots, shape_of(scheduled).width if scheduled else 0)

    def verifies_next(self) -> bool:
        """Whether the next step only decodes, and has room for drafts."""
        scheduler = self._scheduler
        self._close(scheduler.finished_req_ids)
        batch, waiting = scheduler.get_request_counts()
        new = waiting > (0 if scheduler.finished_req_ids else self._unadmitted)
        admits = new and batch < scheduler.max_num_active_reqs
        prefills = admits or any(request.is_prefill_chunk for request in scheduler.running)
        return not prefills and self._widths.limit(batch) > 1

    def schedule(
        self, schedule: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps vLLM's, which meanwhile sees only the local drafter's length."""
        started, displaced = time.monotonic(), dict[Any, list[int]]()
        step = self._channel.guarded(self._plan, displaced) if self._slots else None
        scheduler.num_spec_tokens = self._widths.narrowest - 1
        scheduled = schedule(scheduler, *args, **kwargs)
        scheduler.num_spec_tokens = self._widths.widest - 1
        for request, own in displaced.items():
            # It was left out, and a later step may have no plan. A preempted one has no drafts.
            if request.request_id not in scheduled.num_scheduled_tokens and request.spec_token_ids:
                request.spec_token_ids = own
        if step:
            setattr(scheduled, ipc.ATTRIBUTE, step)
        self._channel.guarded(self._follow, scheduled)
        self._schedule_seconds = time.monotonic() - started
        return scheduled

    def ended(self, scheduled: Any, step_output: Any) -> None:
        """Comes once vLLM has added the step's tokens to its requests."""
        outcome: ipc.StepResult | None = getattr(step_output, ipc.ATTRIBUTE, None)
        if outcome and outcome.fault:
            self._channel.fail(outcome.fault)
        self._channel.guarded(self._commit, scheduled, step_output, outcome)

    def _plan(self, displaced: dict[Any, list[int]]) -> ipc.StepInput:
        """Sets the requests' placeholders, and keeps what they had in `displaced`."""
        widths, plan = self._widths, self._table.plan()
        decoding = [request for request in self._scheduler.running if not request.is_prefill_chunk]
        if not (plan and decoding):
            return ipc.StepInput({}, None, widths.narrowest)
        slots = np.array([self._slots.get(request.request_id, -1) for request in decoding])
        expected = plan.for_batch(slots).expected
        width = widths.fitting(len(decoding), 1 + int(expected.max()))
        if width == 1:
            return ipc.StepInput({}, None, width)
        lengths = expected.clip(widths.narrowest - 1, width - 1)
        if widths.padded and self.verifies_next():  # a step with a prefill has no full graph
            lengths[:] = width - 1
        for request, length in zip(decoding, lengths.tolist(), strict=True):
            displaced[request] = request.spec_token_ids
            request.spec_token_ids = [PLACEHOLDER] * length
        return ipc.StepInput(dict(self._slots), plan, width)

    def _follow(self, scheduled: Any) -> None:
        """Opens requests before their prefill, so that the drafter's own prefill runs beside it."""
        self._close(scheduled.finished_req_ids)
        self._close(scheduled.preempted_req_ids or ())  # one that comes back is opened afresh
        for name in (new.req_id for new in scheduled.scheduled_new_reqs):
            request = self._scheduler.requests[name]
            tracked = tagging.tracked(request, self._scheduler.vllm_config.model_config)
            if tracked and self._table.open(self._free[-1], tracked):
                self._slots[name], self._requests[name] = self._free.pop(), request
        waiting = self._scheduler.get_request_counts()[1]
        self._unadmitted = 0 if waiting and shape_of(scheduled).prefills else waiting

    def _close(self, names: Iterable[str]) -> None:
        for name in self._slots.keys() & names:
            slot, request = self._slots.pop(name), self._requests.pop(name)
            reason = request.get_finished_reason()
            self._table.close(slot, "retracted" if reason is None else str(reason))
            self._free.append(slot)

    def _commit(self, scheduled: Any, step_output: Any, outcome: ipc.StepResult | None) -> None:
        now, step = time.monotonic(), None
        if not (self._slots and scheduled.num_scheduled_tokens):
            return self._timer.restart(now)
        if (shape := shape_of(scheduled)).prefills:
            self._timer.restart(now)
        else:
            batch, rows = len(scheduled.num_scheduled_tokens), scheduled.total_num_scheduled_tokens
            step = self._timer.ended(now, batch, shape.width, rows, self._widths.limit(batch))
            if outcome:
                self._timer.launch_took(self._schedule_seconds + outcome.launch_seconds)
                if outcome.late:
                    self._timer.came_late()
        if runs := self._new_tokens(scheduled.num_scheduled_tokens):
            slots = np.array([self._slots[name] for name in runs])
            counts = np.array([len(run) for run in runs.values()])
            tokens = np.zeros((len(runs), self._widths.widest), np.int64)
            used = np.arange(self._widths.widest) < counts[:, None]
            tokens[used] = [token for run in runs.values() for token in run]
            checked = Checked(np.zeros_like(counts))
            if outcome and outcome.chains is not None:
                chains = self._chains(scheduled, step_output, outcome.chains, list(runs))
                checked = read_checked(chains, self._widths.narrowest - 1, tokens, counts)
            self._table.commit(slots, tokens, counts, checked, step, now)
        self._close(self._scheduler.finished_req_ids)

    def _new_tokens(self, names: Iterable[str]) -> dict[str, list[int]]:
        """From the requests, since vLLM cuts a run at a stop, and may drop a preempted one's."""
        runs = {}
        for name in names:
            if (slot := self._slots.get(name)) is not None:
                known = len(self._table.requests[slot].output)
                if run := self._requests[name].output_token_ids[known:]:
                    runs[name] = run
        return runs

    def _chains(self, scheduled: Any, step_output: Any, chains: Ints, names: list[str]) -> Ints:
        """These requests' rows, cut to what was scheduled and what a grammar allowed."""
        drafts, invalid = scheduled.scheduled_spec_decode_tokens, scheduled.num_invalid_spec_tokens
        rows = chains[[step_output.req_id_to_index[name] for name in names]]
        room = [1 + len(drafts.get(name, ())) - (invalid or {}).get(name, 0) for name in names]
        lengths = rows[:, self._widths.narrowest - 1]
        np.minimum(lengths, room, out=lengths)
        return rows
