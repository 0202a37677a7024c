"""One tail as one target uses it: the drafter between them, and the sequences open on it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.chunked_prefill import ChunkedPrefill
from spectre.gateway.drafters.compressed import (
    SHOWN_TOKENS,
    SHOWN_TOKENS_KEPT_BY_TAIL,
    Compressed,
    Compressor,
    Pace,
)
from spectre.gateway.drafters.mapped import Mapped
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.drafters.windowed import Windowed
from spectre.gateway.engines.base import Drafter, Engine
from spectre.gateway.engines.sglang_plugin import StreamDrafter
from spectre.gateway.runtime.tail_replica import TailReplica
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.id_map import difference

# How long one call may read a prompt: while the tail has users of its own, and otherwise.
SHARED_SLICE_SECONDS, IDLE_SLICE_SECONDS = 0.1, 0.25
TRANSLATED_WINDOW = 0.85  # of the tail's: its tokens may be shorter than the target's

Path = Literal["ids", "mapped", "translated", "text"]


@dataclass(frozen=True)
class PairSpec:
    """All that a drafter is built from. When any of it changes, so does the drafter."""

    watch: TailReplica
    engine: Engine
    compressor: Compressor
    target: Vocabulary | None  # None only where the two share their ids
    tail: Vocabulary | None = None
    path: Path = "ids"


def sharing(
    watch: TailReplica, engine: Engine, compressor: Compressor, target: Vocabulary | None
) -> PairSpec:
    """For a tail with the target's fingerprint. Ids pass as they are until a difference shows."""
    if target and (tail := watch.vocabulary(engine).vocabulary) and difference(target, tail):
        return PairSpec(watch, engine, compressor, target, tail, "mapped")
    return PairSpec(watch, engine, compressor, target)


def path_reason(spec: PairSpec) -> str | None:
    """Why a pair with one fingerprint is mapped, or has not been compared."""
    if spec.path not in ("ids", "mapped"):
        return None
    if spec.target is None:
        return "special tokens are not compared without the target's vocabulary"
    theirs = spec.watch.vocabulary(spec.engine)
    if theirs.vocabulary is None:
        return f"special tokens are not compared without its vocabulary: {theirs.problem}"
    return difference(spec.target, theirs.vocabulary)


def translating(
    watch: TailReplica, engine: Engine, compressor: Compressor, target: Vocabulary
) -> PairSpec | str:
    """For a tail whose ids are not the target's, or why it cannot draft yet."""
    theirs = watch.vocabulary(engine) if engine.facts.fingerprint or watch.tail.tokenizer else None
    if theirs and theirs.vocabulary is None:
        return f"translating for it needs its vocabulary: {theirs.problem}"
    tail = theirs.vocabulary if theirs else None
    path: Path = "translated" if engine.facts.fingerprint else "text"
    return PairSpec(watch, engine, compressor, target, tail, path)


class DrafterPair:
    def __init__(
        self,
        spec: PairSpec,
        planner: Planner,
        borrower: Hashable,
        target_prefill: Callable[[], float | None],
    ) -> None:
        self.spec, self.watch = spec, spec.watch
        self.streams: set[int] = set()
        self._planner, self._borrower, self._target_prefill = planner, borrower, target_prefill
        self._window = spec.engine.facts.window
        self._plugin: StreamDrafter | None = None
        share = 1 if spec.path in ("ids", "mapped") else TRANSLATED_WINDOW
        window = int(self._window * share)
        shown = SHOWN_TOKENS_KEPT_BY_TAIL if spec.engine.facts.plugin else SHOWN_TOKENS
        self._drafter = Compressed(
            self._in_target_ids(), spec.compressor, spec.target, window, self._pace, shown
        )

    def offer(self) -> TailCapacity:
        watch, tail_queue = self.watch, self.watch.tail_queue
        seats, tokens = tail_queue.scheduler.room(self._borrower)
        on_trial = watch.breaker.state == "trial"
        return TailCapacity(
            watch.tail.endpoint.url,
            1 if on_trial else seats,
            tokens,
            self._window,
            busy=tail_queue.busy or on_trial,
            shared=tail_queue.shared,
            draining=watch.tail.lend == "drain",
        )

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        if sequence not in self.streams:
            self.streams.add(sequence)
            self._drafter.open(sequence, prompt, cache_salt)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        if self._plugin:
            self._plugin.draft_steps = self.watch.tail.terms.draft_steps
        return await self._drafter.draft(requests)

    def close(self, sequence: int) -> None:
        if sequence in self.streams:
            self.streams.remove(sequence)
            self._drafter.close(sequence)

    def end(self) -> None:
        for sequence in list(self.streams):
            self.close(sequence)
        self.watch.tail_queue.demand(self._borrower, 0)

    def _in_target_ids(self) -> Drafter:
        spec, engine = self.spec, self.spec.engine
        if spec.target and engine.facts.fingerprint is None:
            return ByText(engine, spec.target, spec.tail)
        drafter = engine.drafter()
        if isinstance(drafter, StreamDrafter):
            self._plugin = drafter
        if engine.facts.prefix_cache:  # without one, each slice would read all before it again
            drafter = ChunkedPrefill(drafter, self.watch.reading, self._slice_seconds)
        drafter = Windowed(drafter, self._window)
        if not (spec.target and spec.tail):
            return drafter
        if spec.path == "translated":
            return Translated(drafter, spec.target, spec.tail)
        # A template's few texts are not worth building a tokenizer for.
        return Mapped(drafter, spec.target, replace(spec.tail, tokenize=engine.tokenize))

    def _slice_seconds(self) -> float:
        return SHARED_SLICE_SECONDS if self.watch.tail_queue.shared else IDLE_SLICE_SECONDS

    def _pace(self) -> Pace:
        time = self._planner.tail(self.watch.tail.endpoint.url).time
        return Pace(
            tail_prefill=self.watch.reading.rate,
            target_prefill=self._target_prefill(),
            target_step=self._planner.usual_step or None,
            tail_token=time.predict(1, 4) / 4 or None,
            cache_tokens=self.watch.tail_queue.scheduler.room(self._borrower)[1],
        )
