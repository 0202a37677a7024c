"""Turns what happens on one link into metrics."""

import time
from collections.abc import Iterable

from spectre.engine_patches.protocol import Closed, Opened, Verdict
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.speculation.messages import MAX_SEQUENCES, Drafted, DraftStats, Event
from spectre.gateway.speculation.sequence import LOOKUP

LEAST_PREFILL = 64  # tokens; a shorter prompt's time is mostly overhead


class LinkMeter:
    def __init__(self, model: str, metrics: DraftMetrics) -> None:
        self._model, self._metrics = model, metrics
        self._counters = metrics.offered, metrics.accepted, metrics.late, metrics.rollbacks
        self._sources: dict[str, str] = {}  # the drafter's name for each tail's URL
        self._prefilling: dict[int, tuple[float, int]] = {}  # since when, and how many tokens
        self._undrafted: dict[int, float] = {}  # since when
        self._prefill_seconds = self._prefill_paces = 0.0
        self._reported: tuple[int, str | None] = 0, None
        self.name(LOOKUP, LOOKUP)

    def name(self, source: str, name: str) -> None:
        self._sources[source] = name
        for counter in self._counters:
            counter.labels(self._model, name)  # so that it shows as 0

    def prefill_rate(self) -> float | None:
        """Tokens a second. Each prompt counts by its time, so a cached one hardly does."""
        return self._prefill_seconds / self._prefill_paces if self._prefill_paces else None

    def saw(self, message: Opened | Verdict | Closed) -> None:
        if isinstance(message, Verdict):
            return self._verdict(message)
        self._prefilling.pop(message.sequence, None)
        self._undrafted.pop(message.sequence, None)
        if isinstance(message, Opened) and len(self._undrafted) < MAX_SEQUENCES:
            self._undrafted[message.sequence] = now = time.monotonic()
            if not message.output and len(message.prompt) >= LEAST_PREFILL:
                self._prefilling[message.sequence] = now, len(message.prompt)

    def drafted(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Drafted) and self._undrafted:
                for sequence, reply in event.results.items():
                    if reply.tokens and (since := self._undrafted.pop(sequence, None)):
                        self._metrics.first_drafts.labels(self._model).inc()
                        seconds = time.monotonic() - since
                        self._metrics.first_draft_seconds.labels(self._model).inc(seconds)

    def tally(self, tally: DraftStats) -> None:
        counts = tally.offered, tally.accepted, tally.late, tally.rollbacks
        for counter, count in zip(self._counters, counts, strict=True):
            if count:
                counter.labels(self._model, self._sources[tally.source]).inc(count)
        if step_counters := self._metrics.step_counters:
            step_counters.tally(tally)

    def report(self, sequences: int, mode: str | None) -> None:
        """The gauges sum over a model's replicas, so each link adds only its change."""
        before, old_mode = self._reported
        self._reported = sequences, mode
        if sequences != before:
            self._metrics.sequences.labels(self._model).inc(sequences - before)
        if mode != old_mode:
            for name, change in ((old_mode, -1), (mode, 1)):
                if name:
                    self._metrics.mode.labels(self._model, name).inc(change)

    def _verdict(self, verdict: Verdict) -> None:
        if step := verdict.step:
            metrics, model, count = self._metrics, self._model, len(verdict.commits)
            tokens = sum(len(commit.tokens) for commit in verdict.commits)
            metrics.steps.labels(model).inc(count)
            metrics.tokens.labels(model).inc(tokens)
            metrics.step_seconds.labels(model).inc(count * step.seconds)
            metrics.wait_seconds.labels(model).inc(count * step.waited)
            if metrics.step_counters:
                metrics.step_counters.step(step, count, tokens)
            return
        for commit in verdict.commits:
            if began := self._prefilling.pop(commit.sequence, None):
                seconds = time.monotonic() - began[0]
                self._prefill_seconds = 0.98 * self._prefill_seconds + seconds
                self._prefill_paces = 0.98 * self._prefill_paces + seconds * seconds / began[1]
