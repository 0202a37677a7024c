"""Makes one link's draft calls, each when its tail's lender lets it go."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from .draft_metrics import DraftMetrics
from .drafters.base import DrafterError, DraftRejected, Guess, Request
from .loan import Loan
from .speculation.lender import Ticket
from .speculation.messages import Call, CallFailed, Cancel, Drafted, Dropped, Event, Reply

logger = logging.getLogger(__name__)

Prompts = Mapping[int, tuple[Sequence[int], str | None]]  # with its cache salt, by sequence


@dataclass(slots=True)
class _Running:
    loan: Loan
    ticket: Ticket
    turn: asyncio.Future[None]
    task: asyncio.Task[None] | None = None
    started: float | None = None


class Caller:
    def __init__(
        self,
        borrower: Hashable,
        prompts: Prompts,
        metrics: DraftMetrics,
        handle: Callable[[Event], None],
    ) -> None:
        self._borrower = borrower
        self._prompts, self._metrics, self._handle = prompts, metrics, handle
        self._calls: dict[int, _Running] = {}

    def call(self, call: Call, loan: Loan) -> None:
        ticket = call.ticket(self._borrower)
        self._calls[call.call] = running = _Running(
            loan, ticket, loan.watch.turnstile.submit(ticket)
        )
        running.task = asyncio.create_task(self._run(call, running))

    def cancel(self, cancel: Cancel) -> None:
        running = self._calls.get(cancel.call)
        if running is None:
            return
        self._end(cancel.call, "cancelled" if running.started else "dropped")
        if running.task:
            running.task.cancel()
        if cancel.late and running.started:
            seconds = time.monotonic() - running.started
            asyncio.get_running_loop().call_soon(running.loan.watch.gave_up, seconds)

    def drop_queued(self) -> list[Dropped]:
        """When a step ends: what they go on from is out of date."""
        queued = [number for number, running in self._calls.items() if not running.turn.done()]
        for number in queued:
            self.cancel(Cancel(number))
        return list(map(Dropped, queued))

    def close(self) -> None:
        for number in list(self._calls):
            self.cancel(Cancel(number))

    async def _run(self, call: Call, running: _Running) -> None:
        await running.turn
        loan, running.started = running.loan, time.monotonic()
        asks = [ask for ask in call.asks if ask.sequence in self._prompts]
        try:
            for ask in asks:
                if ask.sequence not in loan.streams:
                    loan.open(ask.sequence, *self._prompts[ask.sequence])
            most, brief = running.ticket.steps, call.brief
            guesses = await loan.draft(
                [
                    Request(
                        ask.sequence, ask.continuation, min(ask.count, most), ask.settled, brief
                    )
                    for ask in asks
                ]
            )
            replies = {
                ask.sequence: Reply(
                    guess.tokens, guess.confidences, guess.runners_up, guess.reading
                )
                for ask, guess in zip(asks, guesses, strict=True)
            }
        except DraftRejected:
            self._end(call.call, "rejected")
            return self._handle(CallFailed(call.call, rejected=True))
        except Exception as error:
            if not isinstance(error, DrafterError):
                logger.exception("a draft call to %s broke", loan.watch.tail.name)
            self._end(call.call, "failed")
            if loan.watch.engine is loan.pairing.engine:
                loan.watch.failed(error)
            return self._handle(CallFailed(call.call))
        seconds = time.monotonic() - running.started
        self._end(call.call, "ok", self._account(call, loan, guesses, seconds))
        self._handle(Drafted(call.call, replies, seconds))
        loan.watch.succeeded()

    def _account(self, call: Call, loan: Loan, guesses: Sequence[Guess], seconds: float) -> int:
        """Returns the tokens that the call added to the tail's cache."""
        source = loan.watch.tail.name
        self._metrics.call_seconds.labels(source).inc(seconds)
        prompt = sum([guess.usage.prompt for guess in guesses])
        cached = sum([guess.usage.cached for guess in guesses])
        generated = sum([guess.usage.generated for guess in guesses])
        for kind, count in (("prompt", prompt), ("cached", cached), ("generated", generated)):
            self._metrics.tail_tokens.labels(source, kind).inc(count)
        if not call.warm:
            loan.watch.reading.observe(prompt - cached, seconds)
        # Not every engine says what it had cached, so a warm call's prompt is taken to be.
        return generated + (0 if call.warm else prompt - cached)

    def _end(self, number: int, outcome: str, written: int = 0) -> None:
        running = self._calls.pop(number)
        running.loan.watch.turnstile.release(running.ticket, written)
        self._metrics.calls.labels(running.loan.watch.tail.name, outcome).inc()
