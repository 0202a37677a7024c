"""The plugin's part of the scheduler's loop: report the last step, take drafts, plan the next.

Only rank 0 ever looks at a draft as it arrives. The others get a finished plan with SGLang's own
broadcast, so all ranks verify the same drafts at the same step, and a fault here ends speculation
on all of them at once.
"""

import time
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_observability, get_parallel
from sglang.utils import TypeBasedDispatcher

from ..protocol import Step
from ..target.draft_table import DraftTable
from ..target.drafts import Checked, Ints
from ..target.links import log_fault, take_outgoing
from ..target.step_timer import StepTimer
from . import ipc, requests, widths

if TYPE_CHECKING:
    from .verifier import Launched, Verifier

# The overlap loop takes one entry from its queue for each batch. This one stands for a batch that
# was processed early.
PROCESSED = SimpleNamespace(reqs=[]), SimpleNamespace(grammar_advanced=True)


class SchedulerHook:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._verifier: Verifier = scheduler.draft_worker.verifier
        self._verifier.hook = self
        self._send = scheduler.ipc_channels.send_to_tokenizer.send_output
        self._socket = scheduler.ipc_channels.recv_from_tokenizer
        self._timer = StepTimer()
        self._reqs: dict[int, Any] = {}  # those in the table, by slot
        self._draining = False
        # A wait would hold up every group. A drain would also take one group through the broadcast
        # of control messages a second time, while the others are in their next collective.
        self._never_waits = widths.in_lockstep()
        self._pass_metrics = get_observability().enable_forward_pass_metrics
        self._table: DraftTable | None = None  # on other ranks, and after a fault
        if self._socket is not None:
            slots = len(scheduler.req_to_token_pool.req_to_token)
            verifier, parallel = self._verifier, get_parallel()
            replica, replicas = parallel.dp_rank or 0, parallel.num_dp_ranks
            self._table = DraftTable(
                slots, verifier.widest, replica, replicas, verifier.local_length
            )
        if not self._verifier.local_length:  # our own worker knows them with no read
            scheduler.future_map.needs_cpu_seq_lens = False
        scheduler._request_dispatcher += TypeBasedDispatcher(
            [(ipc.NextStep, self._take_plan), (ipc.Drain, self._take_drain)]
        )

    def ingest(self, ingest: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        """Wraps the scheduler's receive, broadcast and dispatch, on every rank."""
        self._verifier.plan = None
        self._draining = False
        received = ingest(*args, **kwargs)
        if self._draining and self._verifier.in_flight:
            queue = self._scheduler.result_queue
            self._scheduler.process_batch_result(*queue.popleft())
            queue.append(PROCESSED)
            if skipper := self._scheduler.request_receiver.recv_skipper:
                skipper._counter = skipper._threshold  # or --scheduler-recv-interval skips the wait
            received += ingest(*args, **kwargs)
        if self._never_waits:  # the broadcast may have waited while another group listened
            self._timer.planned(time.monotonic())
        return received

    def process(
        self, process: Callable[..., None], scheduler: Any, batch: Any, result: Any
    ) -> None:
        """Wraps the processing of a step's result, so that its verdict leaves before its tokens."""
        if result is not PROCESSED[1]:
            if self._verifier.in_flight and self._verifier.in_flight[0].result is result:
                self._verifier.settle()
            if self._pass_metrics and batch.seq_lens_cpu is None:  # those metrics read them
                batch.seq_lens_cpu = torch.tensor([req.seqlen - 1 for req in batch.reqs])
            process(scheduler, batch, result)
            if batch.forward_mode.is_idle():  # another group's prefill is no part of our next step
                self._timer.restart(time.monotonic())

    def receive(self, pull: Callable[[Any], list[Any] | None], receiver: Any) -> list[Any] | None:
        """Wraps the read of the scheduler's socket, which comes before the broadcast."""
        messages = pull(receiver)
        if messages is None:
            return None
        others = _not_ours(messages)
        if (table := self._table) and (table.requests or messages):
            try:
                self._next_step(table, messages, others, lambda: pull(receiver) or [])
            except Exception as error:
                self.fail(error)
        now = time.monotonic()
        self._timer.planned(now)
        if self._scheduler._engine_paused:
            self._timer.restart(now)
        return others

    def opened(self, reqs: Iterable[Any]) -> None:
        """Before a prefill, so that the drafter's own prefill runs beside it."""
        if not (table := self._table):
            return
        try:
            for req in reqs:
                slot = req.kv.req_pool_idx
                if self._reqs.get(slot) is req and not table.requests[slot].output:
                    continue  # a further chunk of its prefill
                if slot in self._reqs:
                    self._close(table, slot)
                if (request := requests.tracked(req)) and table.open(slot, request):
                    self._reqs[slot] = req
            self._flush(table)
        except Exception as error:
            self.fail(error)

    def blocked(self, seconds: float) -> None:
        self._timer.blocked(seconds)

    def launched(self) -> None:
        self._timer.launched(time.monotonic())

    @property
    def tracking(self) -> bool:
        return bool(self._reqs)

    def ended(self, launched: "Launched") -> Step | None:
        """None for a prefill."""
        now, size, layout = time.monotonic(), len(launched.members.slots), launched.layout
        if launched.complete is not None:
            self._timer.restart(now)
            return None
        limit = self._verifier.width_limit(size)
        return self._timer.ended(now, size, layout.width, layout.rows, limit)

    def committed(
        self, slots: Ints, tokens: Ints, counts: Ints, checked: Checked, step: Step | None
    ) -> None:
        if table := self._table:
            try:
                table.commit(slots, tokens, counts, checked, step, time.monotonic())
                self._flush(table)
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        if self._table:
            self._table = None
            self._reqs.clear()
            self._send(ipc.Fault(cause=log_fault(error)))

    def _next_step(
        self, table: DraftTable, messages: list[Any], others: list[Any], pull: Callable[[], Any]
    ) -> None:
        """Takes drafts for as long as is useful, and adds what all ranks must know to `others`."""
        running = self._verifier.in_flight[0] if self._verifier.in_flight else None
        takes_drafts = self._verifier.width_limit(len(self._scheduler.running_batch.reqs)) > 1
        verifies_next = takes_drafts and self._decodes_next()
        may_wait = verifies_next and not self._never_waits
        listens = may_wait or (verifies_next and running is not None)  # which idles no device

        def must_drain() -> bool:
            """A wait depends on the step in flight, and must not hold back its tokens."""
            if not running or not may_wait or others:
                return False
            # Where the launch would block on that step anyway, it may as well take fresh drafts.
            return table.asked_to_wait() or self._verifier.blocks_behind(running)

        if must_drain():
            self._take(table, messages)
            others.append(ipc.Drain())
            return
        for slot in requests.departed(self._reqs):
            self._close(table, slot)  # a request that comes back is opened afresh
        if running:
            table.running(running.members.slots, running.layout.width)
        else:  # the last step may have ended with no commit, while nothing was tracked
            table.running(np.empty(0, np.int64), 0)
        self._take(table, messages)
        started = time.monotonic()
        while listens and not others and (seconds := self.timeout(table, running)) > 0:
            if self._socket.poll(max(1, round(seconds * 1000))):
                messages = pull()
                others += _not_ours(messages)
                self._take(table, messages)
        if not running:
            self._timer.waited(time.monotonic() - started)
        if must_drain():
            others.append(ipc.Drain())
        elif takes_drafts and (plan := table.plan()):
            others.append(ipc.NextStep(plan=plan))

    def _decodes_next(self) -> bool:
        """False if a prefill can run."""
        scheduler = self._scheduler
        admits = scheduler.waiting_queue and not scheduler.running_batch.batch_is_full
        return not (admits or scheduler.chunked_req is not None or scheduler._engine_paused)

    def timeout(self, table: DraftTable, running: "Launched | None") -> float:
        """Seconds to listen for drafts before asking again."""
        if running and (running.complete is not None or running.done.query()):
            return 0.0
        width = running.layout.width if running else None
        seconds = self._timer.timeout(table, time.monotonic(), width)
        if running is None:
            return seconds
        # A millisecond at a time, in case the step ends sooner than the last ones did.
        return 0.001 if seconds >= 0.001 else 0.0

    def _close(self, table: DraftTable, slot: int) -> None:
        finished = self._reqs.pop(slot).finished_reason
        table.close(slot, finished.to_json()["type"] if finished else "retracted")

    def _take(self, table: DraftTable, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, ipc.LinkInput):
                table.offer(message.gateway, message.drafts)
            elif isinstance(message, ipc.LinkChanged):
                table.link_changed(message.gateway, message.link)
        self._flush(table)

    def _flush(self, table: DraftTable) -> None:
        for output in take_outgoing(table):
            self._send(ipc.LinkOutput(output=output))

    def _take_plan(self, message: ipc.NextStep) -> None:
        self._verifier.plan = message.plan

    def _take_drain(self, _: ipc.Drain) -> None:
        self._draining = True


def _not_ours(messages: list[Any]) -> list[Any]:
    return [message for message in messages if not isinstance(message, ipc.FROM_LINKS)]
