"""One tail as one target uses it: the drafter between them, and the sequences open on it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from spectre.gateway.drafters.build import Path, build_drafter
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.prompt_budget import Throughputs
from spectre.gateway.engines.base import Engine
from spectre.gateway.runtime.tail_replica import TailReplica
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.messages import TailCapacity
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.id_map import difference

# How long one call may prefill: while the tail has users of its own, and otherwise.
SHARED_CHUNK_SECONDS, IDLE_CHUNK_SECONDS = 0.1, 0.25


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
        target: Hashable,
        target_prefill: Callable[[], float | None],
    ) -> None:
        self.spec = spec
        self.watch = spec.watch
        self.streams: set[int] = set()
        self._planner, self._target, self._target_prefill = planner, target, target_prefill
        self._drafter = build_drafter(
            spec.engine,
            spec.path,
            spec.target,
            spec.tail,
            compressor=spec.compressor,
            prefill=self.watch.reading,
            chunk_seconds=self._chunk_seconds,
            draft_steps=lambda: self.watch.tail.terms.draft_steps,
            throughputs=self._throughputs,
        )

    def offer(self) -> TailCapacity:
        watch = self.watch
        tail_queue = self.watch.tail_queue
        max_sequences, tokens = tail_queue.scheduler.room(self._target)
        on_trial = watch.breaker.state == "trial"
        return TailCapacity(
            watch.tail.endpoint.url,
            1 if on_trial else max_sequences,
            tokens,
            self.spec.engine.facts.window,
            busy=tail_queue.busy or on_trial,
            shared=tail_queue.shared,
            draining=watch.tail.lend == "drain",
        )

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        if sequence not in self.streams:
            self.streams.add(sequence)
            self._drafter.open(sequence, prompt, cache_salt)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        return await self._drafter.draft(requests)

    def close(self, sequence: int) -> None:
        if sequence in self.streams:
            self.streams.remove(sequence)
            self._drafter.close(sequence)

    def end(self) -> None:
        for sequence in list(self.streams):
            self.close(sequence)
        self.watch.tail_queue.demand(self._target, 0)

    def _chunk_seconds(self) -> float:
        return SHARED_CHUNK_SECONDS if self.watch.tail_queue.shared else IDLE_CHUNK_SECONDS

    def _throughputs(self) -> Throughputs:
        time = self._planner.tail(self.watch.tail.endpoint.url).time
        return Throughputs(
            tail_prefill=self.watch.reading.rate,
            target_prefill=self._target_prefill(),
            target_step=self._planner.usual_step or None,
            tail_token=time.predict(1, 4) / 4 or None,
            cache_tokens=self.watch.tail_queue.scheduler.room(self._target)[1],
        )
