"""Rank 0's part of a round: report the last step, wait for drafts, tell all ranks the next.

Only rank 0 ever looks at a draft as it arrives. The others get a finished plan with SGLang's own
broadcast, so all ranks verify the same drafts at the same step, and a fault here ends speculation
on all of them at once.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.runtime_context import get_parallel
from sglang.utils import TypeBasedDispatcher

from ..protocol import Closed, Opened, Step, Verdict, frame
from . import ipc
from .desk import Desk
from .sequence import Sequence

logger = logging.getLogger(__name__)


class Receiver:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._worker = scheduler, scheduler.draft_worker
        self._worker.observer = self
        self._send = scheduler.ipc_channels.send_to_tokenizer.send_output
        self._waited = 0.0
        self._desk: Desk | None = None  # on other ranks, and after a fault
        if scheduler.ipc_channels.recv_from_tokenizer is not None:
            replica = get_parallel().dp_rank or 0
            self._desk = Desk(replica, self._worker.speculative_num_draft_tokens)
        scheduler._request_dispatcher += TypeBasedDispatcher([(ipc.Plan, self._worker.take_plan)])

    def receive(self, pull: Callable[[Any], list[Any] | None], receiver: Any) -> list[Any] | None:
        """Wraps the scheduler's read of its socket, which comes before the broadcast."""
        self._worker.plan = {}
        if (self._desk and self._desk.following) or not self._scheduler.last_batch:
            self._worker.settle()  # under the overlap scheduler the last step is still in flight
        messages = pull(receiver)
        if messages is None:
            return None
        started = time.monotonic()
        others = self._take_ours(messages)
        while not others and (seconds := self._patience()) > 0:
            receiver.recv_from_tokenizer.poll(max(1, round(seconds * 1000)))
            others = self._take_ours(pull(receiver) or [])
        if self._desk and self._desk.following:
            self._waited += time.monotonic() - started
            with self._guard():
                if drafts := dict(self._desk.plan()):
                    others.append(ipc.Plan(drafts=drafts))
        return others

    def opened(self, reqs: Iterable[Any]) -> None:
        """Before a prefill, so that the drafter's own prefill runs beside it."""
        if desk := self._desk:
            with self._guard():
                for req in reqs:
                    desk.open(req)
                self._flush(desk)

    def committed(self, runs: list[tuple[Sequence, list[int], int]], step: Step | None) -> None:
        if desk := self._desk:
            with self._guard():
                if step:
                    step = Step(step.seconds, step.batch, step.width, step.rows, self._waited)
                desk.commit(runs, step, time.monotonic())
                self._flush(desk)
        self._waited = 0.0

    def fail(self, error: Exception) -> None:
        if self._desk:
            self._desk = None
            logger.error("SPECTRE turns speculation off after a fault", exc_info=error)
            self._send(ipc.Fault(cause=type(error).__name__))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def _take_ours(self, messages: list[Any]) -> list[Any]:
        ours = ipc.LinkInput, ipc.LinkChanged
        if desk := self._desk:
            with self._guard():
                desk.sweep()
                for message in messages:
                    if isinstance(message, ipc.LinkInput):
                        desk.offer(message.gateway, message.drafts)
                    elif isinstance(message, ipc.LinkChanged):
                        desk.link_changed(message.gateway, message.link)
                self._flush(desk)
        return [message for message in messages if not isinstance(message, ours)]

    def _patience(self) -> float:
        scheduler = self._scheduler
        with self._guard():
            if not self._desk or scheduler.chunked_req is not None:
                return 0
            if scheduler.waiting_queue and not scheduler.running_batch.batch_is_full:
                return 0  # a prefill can run
            last = scheduler.last_batch
            if scheduler.enable_overlap and last and last.forward_mode.is_extend():
                return 0  # its first tokens go out only after the next launch
            return self._desk.patience(time.monotonic())
        return 0

    def _flush(self, desk: Desk) -> None:
        while desk.outbox:
            gateway, messages = desk.outbox.popitem()
            running = [m.sequence for m in messages if isinstance(m, Opened)]
            running += [c.sequence for m in messages if isinstance(m, Verdict) for c in m.commits]
            closed = [m.sequence for m in messages if isinstance(m, Closed)]
            link, frames = desk.links[gateway], b"".join(map(frame, messages))
            self._send(
                ipc.LinkOutput(
                    gateway=gateway, link=link, frames=frames, running=running, closed=closed
                )
            )
