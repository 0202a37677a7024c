"""The plugin's part of an engine core's loop: take drafts, and wait for them if a gateway asks.

Under async scheduling a step is in flight while the next is scheduled. That goes on unless a
gateway asks to wait, since a wait depends on the tokens of the step in flight.
"""

import queue
import time
from collections.abc import Callable
from typing import Any

from ..target.draft_table import DraftTable
from ..target.step_timer import StepTimer
from . import support
from .channel import Channel
from .scheduling import Steps, shape_of
from .widths import Setup, Widths

Read = Callable[[Any], None]


class CoreHook:
    def __init__(self, core: Any) -> None:
        config = core.vllm_config
        setup, widths = Setup.of(config), Widths(config)
        self._core = core
        self._table = DraftTable(
            config.scheduler_config.max_num_seqs,
            widths.widest,
            config.parallel_config.data_parallel_index,
            setup.replicas,
            setup.local_length,
        )
        self._timer = StepTimer()
        self.channel = Channel(core, self._table)
        self.steps = Steps(core.scheduler, widths, self._table, self._timer, self.channel)
        self._never_waits = setup.lockstep  # a wait would hold up every engine
        self._needs_exact_lengths = support.needs_exact_lengths(config.model_config)
        self._draining = False

    def before_step(self, read: Read) -> None:
        """Wraps the reading of the core's input, which blocks only while there is no work."""
        core, guarded = self._core, self.channel.guarded
        self._read(read)
        while self._table.requests and core.is_running() and guarded(self.steps.verifies_next):
            if core.batch_queue and not self._never_waits and guarded(self._table.asked_to_wait):
                self._drain()
                self._read(read)
            elif seconds := guarded(self._timeout):
                self._listen(seconds)
            else:
                break
        if self._needs_exact_lengths and guarded(self._lengths_unsure):
            self._drain()
            self._read(read)

    def has_requests(self, has_requests: Callable[[Any], bool], scheduler: Any) -> bool:
        return not self._draining and has_requests(scheduler)

    def grammar_masks(self, make: Callable[..., Any], scheduler: Any, scheduled: Any) -> Any:
        """A grammar needs the drafts' ids, and vLLM fetches them only behind a step in flight."""
        if scheduled.has_structured_output_requests and not (
            scheduled.pending_structured_output_tokens
        ):
            drafts = scheduled.scheduled_spec_decode_tokens
            requests = (scheduler.requests[name] for name, ids in drafts.items() if ids[0] < 0)
            if any(request.use_structured_output for request in requests):
                on_device = self._core.model_executor.take_draft_token_ids()
                scheduler.update_draft_token_ids_in_output(on_device, scheduled)
        return make(scheduler, scheduled)

    def _read(self, read: Read) -> None:
        idle = not self._core.has_work()
        if self._table.requests:
            self.channel.guarded(self.steps.running, self._in_flight())
        read(self._core)
        if idle:
            self._timer.restart(time.monotonic())

    def _in_flight(self) -> Any:
        """The scheduler output of the step in flight, if there is one."""
        return self._core.batch_queue[0][1] if self._core.batch_queue else None

    def _drain(self) -> None:
        """With nothing to schedule, vLLM's step only collects the one in flight."""
        self._draining = True
        try:
            self._core._process_engine_step()
        finally:
            self._draining = False

    def _timeout(self) -> float:
        """Seconds to listen for drafts before the next step is scheduled."""
        shape = shape_of(scheduled) if (scheduled := self._in_flight()) else None
        if shape.prefills if shape else self._never_waits:
            return 0.0
        return self._timer.timeout(self._table, time.monotonic(), shape.width if shape else None)

    def _lengths_unsure(self) -> bool:
        """Whether a step with drafts may follow one whose rejected rows are still counted."""
        scheduled = self._in_flight()
        return bool(scheduled and shape_of(scheduled).width > 1 and self._table.expects_drafts())

    def _listen(self, seconds: float) -> None:
        started = time.monotonic()
        try:
            message = self._core.input_queue.get(timeout=seconds)
        except queue.Empty:
            pass
        else:
            self._core._handle_client_request(*message)
        if not self._core.batch_queue:
            self._timer.waited(time.monotonic() - started)
