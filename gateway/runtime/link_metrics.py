"""Counts what happens on one target replica's link, for Prometheus and for the status page."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from spectre.engine_patches.protocol import Closed, Commit, Opened, Step, Verdict
from spectre.gateway.runtime.metrics import DraftMetrics
from spectre.gateway.speculation.agreement import run_length
from spectre.gateway.speculation.local_drafter import LocalDrafter
from spectre.gateway.speculation.messages import MAX_SEQUENCES, Drafted, DraftStats, Event
from spectre.gateway.speculation.sequence import LOCAL, LOOKUP

LEAST_PREFILL = 64  # tokens; a shorter prompt's time is mostly overhead

Counts = defaultdict[str, float]


def no_counts() -> Counts:
    return defaultdict(float)


class LinkMeter:
    def __init__(
        self,
        model: str,
        metrics: DraftMetrics,
        step_time: Callable[[float], float],
        mode: Callable[[], str],
    ) -> None:
        """`step_time` predicts a step's seconds from its rows; `mode` gives the present mode."""
        self._model = model
        self._metrics = metrics
        self._step_time = step_time
        self._mode = mode
        self._counters = metrics.offered, metrics.accepted, metrics.late, metrics.rollbacks
        self._sources: dict[str, str] = {}  # the drafter's name for each tail's URL
        self._reported: tuple[int, str | None] = 0, None
        self._fewest_rows = float("inf")
        self._local = LocalDrafter(0)
        self._uncounted: list[tuple[Step, Sequence[Commit]]] = []
        self._step_counts = no_counts()
        self._draft_counts: defaultdict[str, Counts] = defaultdict(no_counts)

    def begin_link(self) -> None:
        """Forget the last link's sequences and prefill rate: the engine may be another now."""
        self._prefilling: dict[int, tuple[float, int]] = {}  # since when, and how many tokens
        self._undrafted: dict[int, float] = {}  # since when
        self._prefill_seconds = self._prefill_paces = 0.0
        self.name(LOOKUP, LOOKUP)

    def set_local_drafter(self, local: LocalDrafter) -> None:
        self._local = local
        if local.length:
            self.name(LOCAL, LOCAL)

    def take_counts(self) -> tuple[Counts, dict[str, Counts]]:
        """Those since the last call: of steps, and of drafts by a tail's URL, LOOKUP or LOCAL."""
        taken = self._step_counts, self._draft_counts
        self._step_counts = no_counts()
        self._draft_counts = defaultdict(no_counts)
        return taken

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

    def count_steps(self) -> None:
        """Counts those that it has seen. It is a call of its own so that no draft waits for it."""
        for step, commits in self._uncounted:
            self._count_step(step, commits)
        self._uncounted.clear()

    def drafted(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Drafted) and self._undrafted:
                for sequence, reply in event.results.items():
                    if reply.tokens and (since := self._undrafted.pop(sequence, None)):
                        self._metrics.first_drafts.labels(self._model).inc()
                        seconds = time.monotonic() - since
                        self._metrics.first_draft_seconds.labels(self._model).inc(seconds)

    def count_drafts(self, stats: DraftStats) -> None:
        counts = stats.offered, stats.accepted, stats.late, stats.rollbacks
        for counter, count in zip(self._counters, counts, strict=True):
            if count:
                counter.labels(self._model, self._sources[stats.source]).inc(count)
        recent = self._draft_counts[stats.source]
        recent["offered"] += stats.offered
        recent["accepted"] += stats.accepted
        recent["late"] += stats.late

    def report(self, sequences: int, mode: str | None) -> None:
        """Set the link's gauges. They sum over a model's replicas, so it adds only its change."""
        before, old_mode = self._reported
        self._reported = sequences, mode
        if sequences != before:
            self._metrics.sequences.labels(self._model).inc(sequences - before)
        if mode != old_mode:
            for name, change in ((old_mode, -1), (mode, 1)):
                if name:
                    self._metrics.mode.labels(self._model, name).inc(change)

    def _verdict(self, verdict: Verdict) -> None:
        if verdict.step:
            return self._uncounted.append((verdict.step, verdict.commits))
        for commit in verdict.commits:
            if began := self._prefilling.pop(commit.sequence, None):
                seconds = time.monotonic() - began[0]
                self._prefill_seconds = 0.98 * self._prefill_seconds + seconds
                self._prefill_paces = 0.98 * self._prefill_paces + seconds * seconds / began[1]

    def _count_step(self, step: Step, commits: Sequence[Commit]) -> None:
        """A step counts once for each of our sequences in it."""
        sequences, tokens = len(commits), sum([len(each.tokens) for each in commits])
        self._metrics.steps.labels(self._model).inc(sequences)
        self._metrics.tokens.labels(self._model).inc(tokens)
        self._metrics.step_seconds.labels(self._model).inc(sequences * step.seconds)
        self._metrics.wait_seconds.labels(self._model).inc(sequences * step.waited)
        counts = self._step_counts
        counts["steps"] += sequences
        counts["tokens"] += tokens
        counts["batch"] += sequences * step.batch
        counts[self._mode()] += sequences
        if plain := self._plain_seconds(step):
            counts["priced_steps"] += sequences
            counts["plain_seconds"] += self._plain_steps(commits, tokens) * plain
            counts["spent_seconds"] += sequences * (step.seconds + step.waited)
        self._fewest_rows = min(self._fewest_rows, step.rows)

    def _plain_seconds(self, step: Step) -> float | None:
        """The step's time without our drafts, or None if no step that small has been timed."""
        rows = step.batch * (1 + self._local.length)
        if step.rows <= rows:
            return step.seconds
        return self._step_time(rows) if rows >= self._fewest_rows else None

    def _plain_steps(self, commits: Sequence[Commit], tokens: int) -> float:
        """The steps that the target would have taken for these tokens without us."""
        local = self._local
        if not local.length:
            return tokens
        # Where ours are right, as in a copy, the local drafter mostly does better than usual.
        rate = run_length(max(local.acceptance, local.beside_ours.rate(0.0, 1)), local.length)
        beyond = tokens - len(commits) - sum([each.local_right for each in commits])
        return len(commits) + beyond / rate
