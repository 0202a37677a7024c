"""Carries out the controller's commands for one open link, and feeds it what comes back."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence

from spectre.engine_patches.protocol import BRANCHES, NEVER_WAITS, Closed, Verdict
from spectre.gateway.runtime import backlog
from spectre.gateway.runtime.dispatch import DraftDispatcher
from spectre.gateway.runtime.link import Announced, Link
from spectre.gateway.runtime.link_metrics import LinkMeter
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.runtime.pair import DrafterPair, PairSpec
from spectre.gateway.runtime.predictions import Predictions
from spectre.gateway.runtime.prompt_store import PromptStore
from spectre.gateway.runtime.request_hints import TaggedRequests
from spectre.gateway.runtime.sequences import Sequences
from spectre.gateway.speculation.controller import Controller
from spectre.gateway.speculation.messages import (
    Call,
    Cancel,
    Command,
    DraftStats,
    Event,
    Owned,
    Send,
    Tails,
)
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.reasons import Reason
from spectre.gateway.vocabulary.base import Vocabulary

COUNT_EVERY = 64  # verdicts between two counts of the answers' tokens
LEARN_DELAY = 0.002  # seconds, in which a round's drafts have left


class LinkSession:
    def __init__(
        self,
        meter: LinkMeter,
        link: Link,
        planner: Planner,
        metrics: DraftMetrics,
        tagged: TaggedRequests,
        store: PromptStore,
        vocabulary: Callable[[], Vocabulary | None],
    ) -> None:
        hello = link.hello
        planner.set_target(
            hello.widths,
            hello.local_length,
            may_wait=NEVER_WAITS not in hello.capabilities,
            holds_branches=BRANCHES in hello.capabilities,
        )
        meter.set_local_drafter(planner.local)
        self._link = link
        self._planner = planner
        self._tagged = tagged
        self._vocabulary = vocabulary
        self._controller = Controller(planner, hello.vocab_size)
        self._meter = meter
        self._sequences = Sequences(store)
        self._dispatcher = DraftDispatcher(
            self, self._sequences.prompts, metrics, self._handle, planner.own_time
        )
        self._pairs: dict[str, DrafterPair] = {}  # by the tail's URL
        self._predictions = Predictions(self._handle)
        self._learning: asyncio.TimerHandle | None = None
        self._verdicts = 0

    @property
    def sequences(self) -> int:
        return len(self._controller.sequences)

    def without_drafts(self) -> Counter[Reason]:
        return self._controller.without_drafts() + self._sequences.without_drafts()

    async def run(self) -> None:
        """Until the link fails."""
        try:
            while True:
                for at, (messages, behind) in enumerate(backlog.parts(await self._link.receive())):
                    if at:
                        await asyncio.sleep(0)
                    await self._receive(messages, behind)
        finally:
            self._dispatcher.close()
            for sequence in self._sequences.prompts:
                self._predictions.close(sequence)
            self._sequences.end()
            for pair in self._pairs.values():
                pair.end()
            self._learn()
            self._meter.report(0, None)

    def use(self, specs: Sequence[PairSpec]) -> None:
        """After any change in the config, a tail or its load."""
        before, self._pairs = self._pairs, {}
        wanted = {spec.tail.url: spec for spec in specs}
        for url, pair in before.items():
            if wanted.get(url) == pair.spec:
                self._pairs[url] = pair
            else:
                pair.end()
        # In two steps: a sequence on a pair that is replaced has to start over on it.
        if len(self._pairs) < len(before):
            self._handle(self._tails())
        if new := wanted.keys() - self._pairs.keys():
            for url in new:
                self._pairs[url] = DrafterPair(
                    wanted[url], self._planner, self, self._meter.prefill_rate
                )
                self._meter.name(url, wanted[url].tail.name)
            self._claim()
        self._handle(self._tails())

    def _claim(self) -> None:
        for pair in self._pairs.values():
            pair.tail.queue.demand(self, len(self._sequences.prompts))

    def _tails(self) -> Tails:
        return Tails(tuple(pair.capacity() for pair in self._pairs.values()))

    async def _receive(self, messages: Sequence[backlog.Message], behind: bool) -> None:
        before, events = len(self._sequences.prompts), list[Event]()
        for message in messages:
            if isinstance(message, Verdict):
                self._meter.saw(message)
                self._verdicts += 1
                events += [*self._dispatcher.drop_queued(), message] if message.step else [message]
            elif isinstance(message, Closed):
                events.append(self._close(message))
            else:
                events += await self._open(message)
        if len(self._sequences.prompts) != before:
            self._claim()
        self._handle(*events, self._tails(), behind=behind)
        if self._verdicts >= COUNT_EVERY or not self._controller.sequences:
            self._verdicts = 0
            self._keep_within_memory()

    async def _open(self, announced: Announced) -> list[Event]:
        sequence, events = announced.sequence, list[Event]()
        if sequence in self._sequences.prompts:
            events.append(self._close(Closed(sequence=sequence, reason="replaced")))
        hints = self._tagged.announced(announced.tag)
        if (opened := await self._sequences.admit(announced)) is None:
            return events
        self._meter.saw(opened)
        events += [Owned(sequence, hints.tenant), opened] if hints.tenant else [opened]
        if hints.prediction and (vocabulary := self._vocabulary()):
            events += self._predictions.open(sequence, opened.tag, hints.prediction, vocabulary)
        return events

    def _close(self, closed: Closed) -> Closed:
        self._meter.saw(closed)
        self._sequences.close(closed.sequence)
        self._predictions.close(closed.sequence)
        for pair in self._pairs.values():
            pair.close(closed.sequence)
        return closed

    def _keep_within_memory(self) -> None:
        """Gives up the newest sequence at each message, for as long as the answers do not fit."""
        if (sequence := self._sequences.over_limit(self._controller.sequences)) is not None:
            self._handle(self._close(Closed(sequence=sequence, reason="memory")))
            self._sequences.refuse(sequence, "memory_limit")
            self._claim()
            self._verdicts = COUNT_EVERY  # count again at the next message

    def _handle(self, *events: Event, behind: bool = False) -> float | None:
        """Returns when it sent drafts to the target, if it did."""
        called, since, sent = False, time.monotonic(), None
        try:
            for command in self._controller.handle(*events, behind=behind):
                self._carry_out(command, since)
                called |= isinstance(command, Call)
                sent = time.monotonic() if isinstance(command, Send) else sent
        except Exception:
            # The controller may be half way through a change. A new link starts anew.
            self._link.abort()
            raise
        self._meter.drafted(events)
        if not self._controller.sequences:
            self._learn()
        elif not called:
            self._learn_within(LEARN_DELAY)
        else:  # at the call's end, unless that takes long
            self._learn_within(max(LEARN_DELAY, self._planner.usual_step))
        return sent

    def _learn_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._learning is None or self._learning.when() > loop.time() + seconds:
            if self._learning:
                self._learning.cancel()
            self._learning = loop.call_later(seconds, self._learn)

    def _learn(self) -> None:
        if self._learning:
            self._learning.cancel()
            self._learning = None
        self._meter.count_steps()
        for stats in self._controller.learn():
            self._meter.count_drafts(stats)
        self._meter.report(self.sequences, self._planner.plan.mode)

    def _carry_out(self, command: Command, since: float) -> None:
        match command:
            case Send():
                self._link.send(command.drafts)
            case Call():
                self._start(command, since)
            case Cancel():
                self._dispatcher.cancel(command)
            case DraftStats():
                self._meter.count_drafts(command)

    def _start(self, call: Call, since: float) -> None:
        pair = self._pairs[call.tail]
        if call.prefill:  # its sequences may have moved here, and their old places be wanted
            for other in self._pairs.values():
                for sequence in [s for s in other.sequences if not self._is_on(s, other)]:
                    other.close(sequence)
        self._dispatcher.call(call, pair, since)

    def _is_on(self, sequence: int, pair: DrafterPair) -> bool:
        state = self._controller.sequences.get(sequence)
        return state is not None and state.tail == pair.tail.url
