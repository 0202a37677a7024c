"""Gives draft streams their steps in the scheduler's loop, and keeps their faults out of it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from sglang.srt.runtime_context import get_parallel
from sglang.utils import TypeBasedDispatcher

from . import ipc, support
from .drafting import Drafting

logger = logging.getLogger(__name__)


class Tail:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._answer = scheduler.ipc_channels.send_to_tokenizer.send_output  # only rank 0's sends
        self._drafting: Drafting | None = None
        self._off = ""
        self._rank = get_parallel().dp_rank or 0
        if obstacles := support.obstacles(scheduler):
            self._off = f"the drafter plugin does not work with {', '.join(obstacles)}"
            logger.warning("SPECTRE: %s. It is off, and drafts take the stock route.", self._off)
        else:
            self._drafting = Drafting(scheduler, self._answer)
            logger.info("SPECTRE: the drafter plugin is on")
        kinds = ipc.DraftCall, ipc.DraftCancel, ipc.DraftTick
        scheduler._request_dispatcher += TypeBasedDispatcher([(k, self._take) for k in kinds])

    @property
    def busy(self) -> bool:
        return not self._off and self._drafting is not None and self._drafting.busy

    @property
    def slots(self) -> int:
        drafting = self._drafting
        return drafting.memory.slots + drafting.forks.slots if drafting else 0

    @property
    def private_tokens(self) -> int:
        drafting = self._drafting
        return drafting.memory.private_tokens() + drafting.forks.tokens if drafting else 0

    def run(self, ingest: Callable[[], list[Any]]) -> list[Any]:
        """Wraps the read of the scheduler's socket. When it returns, native requests get a step.

        It reads again after each draft step, so that new calls join in and cancelled ones stop.
        """
        received = ingest()
        if self._off or not (drafting := self._drafting):
            return received
        for streak in count(1):
            more = False
            with self._guard():
                if drafting.busy and support.suspended(self._scheduler):
                    drafting.drop_all()
                more = drafting.busy and drafting.step(streak)
            if not more:
                break
            received += ingest()
            if self._off:
                break
        with self._guard():
            drafting.make_room_for_natives()
        return received

    def drop_all(self) -> None:
        if self._drafting:
            with self._guard():
                self._drafting.drop_all()

    def _take(self, message: Any) -> None:
        if isinstance(message, ipc.DraftCall) and message.call.rank != self._rank:
            return  # every data-parallel rank is sent every call
        if (drafting := self._drafting) and not self._off:
            with self._guard():
                if isinstance(message, ipc.DraftCall):
                    drafting.take(message)
                elif isinstance(message, ipc.DraftCancel):
                    drafting.cancel(message)
                else:
                    drafting.tick(message)
        if self._off and isinstance(message, ipc.DraftCall):
            refusal = 501, "disabled", self._off
            self._answer(ipc.DraftAnswer(number=message.number, drafts=[], refusal=refusal))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.error("SPECTRE turns the drafter plugin off after a fault", exc_info=error)
            first, self._off = (
                not self._off,
                f"a fault ({type(error).__name__}) turned the drafter plugin off until the engine"
                " restarts; its log has the traceback",
            )
            if first:
                self.drop_all()
