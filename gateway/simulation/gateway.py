"""A gateway in virtual time: the real controller, between one simulated link and its tails."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from spectre.engine_patches.protocol import Draft, Verdict
from spectre.gateway.simulation.costs import Costs
from spectre.gateway.simulation.engine import Script
from spectre.gateway.simulation.tail import Tail
from spectre.gateway.speculation.controller import Controller
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lending.scheduler import QueuedCall
from spectre.gateway.speculation.messages import (
    Call,
    Cancel,
    Drafted,
    DraftStats,
    Dropped,
    Event,
    Send,
    Settings,
    Tails,
)
from spectre.gateway.speculation.planner import Planner


class Gateway:
    def __init__(
        self,
        costs: Costs,
        settings: Settings,
        vocab_size: int,
        tails: Sequence[Tail],
        scripts: Mapping[int, Script],
        send: Callable[[Sequence[Draft]], None],
    ) -> None:
        """`scripts`: those of the open sequences. `send` takes drafts to the target."""
        self.planner = Planner(settings)
        self.planner.set_target(costs.widths, costs.local_length, holds_branches=True)
        self.controller = Controller(self.planner, vocab_size)
        self.tails = {tail.name: tail for tail in tails}
        self.accepted = Counter[str]()  # draft tokens, by source
        self._confidences, self._scripts, self._send = costs.confidences, scripts, send
        self._calls: dict[int, tuple[Tail, QueuedCall]] = {}
        for tail in tails:
            tail.listeners.append(self.tails_changed)

    def receive(self, messages: Sequence[Event]) -> None:
        """From the link."""
        dropped = []
        if any(isinstance(message, Verdict) and message.step for message in messages):
            dropped = [n for n, (tail, call) in self._calls.items() if call in tail.scheduler.queue]
        for number in dropped:
            self._cancel(number)
        for tail in self.tails.values():
            tail.scheduler.demand(self, len(self._scripts))
        tails = Tails(tuple(tail.capacity(self) for tail in self.tails.values()))
        self.handle(*map(Dropped, dropped), *messages, tails)

    def tails_changed(self) -> None:
        self.receive(())

    def handle(self, *events: Event) -> None:
        for command in (*self.controller.handle(*events), *self.controller.learn()):
            match command:
                case Send():
                    self._send(command.drafts)
                case Call():
                    self.start(command)
                case Cancel():
                    self._cancel(command.call)
                case DraftStats():
                    self.accepted[command.source] += command.accepted

    def start(self, call: Call) -> None:
        tail, queued = self.tails[call.tail], call.queued(self)
        self._calls[call.call] = tail, queued
        tail.submit(queued, partial(self._drafted, call, queued), call.branches)

    def _cancel(self, number: int) -> None:
        if number in self._calls:
            tail, queued = self._calls.pop(number)
            tail.release(queued)

    def _drafted(self, call: Call, queued: QueuedCall, seconds: float) -> None:
        del self._calls[call.call]
        results = {}
        for request in call.requests:
            if script := self._scripts.get(request.sequence):
                count = min(request.count, queued.steps)
                brief = request.brief or not self._confidences
                results[request.sequence] = _draft(
                    script, replace(request, count=count, brief=brief)
                )
        self.handle(Drafted(call.call, results, seconds))


def _draft(script: Script, request: DraftRequest) -> DraftResult:
    result, branches = script.draft(request), []
    for back, token in request.forks if request.count > 1 and result.runners_up else ():
        kept = request.draft[: len(request.draft) - back]
        draft = (*kept, result.runners_up[0][0] if token is None else token)
        branches.append(script.draft(replace(request, draft=draft, count=request.count - 1)))
    return replace(result, branches=tuple(branches)) if branches else result
