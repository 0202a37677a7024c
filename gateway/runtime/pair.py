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
from spectre.gateway.vocabulary.loader import VocabularyLoader

# How long one call may prefill: while the tail has users of its own, and otherwise.
SHARED_CHUNK_SECONDS, IDLE_CHUNK_SECONDS = 0.1, 0.25


@dataclass(frozen=True)
class PairSpec:
    """All that a drafter is built from. When any of it changes, so does the drafter."""

    tail: TailReplica
    engine: Engine
    compressor: Compressor
    target_vocabulary: Vocabulary | None  # None only where the two share their ids
    tail_vocabulary: Vocabulary | None = None
    path: Path = "ids"


def pair_spec(
    tail: TailReplica,
    compressor: Compressor,
    fingerprint: str | None,
    loader: VocabularyLoader | None,
    replaying: bool = False,
) -> PairSpec | str:
    """How a tail drafts for the target with this fingerprint and vocabulary, or why it does not."""
    engine = tail.engine
    if tail.config.lend == "off":
        return "lend is off"
    if engine is None:
        return tail.problem or ""
    ours = loader.vocabulary if loader else None
    same_ids = engine.facts.fingerprint == fingerprint
    if ours is None:
        if loader is None or (same_ids and not replaying):
            return PairSpec(tail, engine, compressor, None)
        purpose = "replaying" if replaying else "translating for it"
        return f"{purpose} needs the target's vocabulary: {loader.problem}"
    if not (engine.facts.fingerprint or tail.config.tokenizer):
        return PairSpec(tail, engine, compressor, ours, None, "text")
    theirs = tail.vocabulary(engine)
    if same_ids:  # they pass as they are until a difference shows
        if theirs.vocabulary and difference(ours, theirs.vocabulary):
            return PairSpec(tail, engine, compressor, ours, theirs.vocabulary, "mapped")
        return PairSpec(tail, engine, compressor, ours)
    if theirs.vocabulary is None:
        return f"translating for it needs its vocabulary: {theirs.problem}"
    path: Path = "translated" if engine.facts.fingerprint else "text"
    return PairSpec(tail, engine, compressor, ours, theirs.vocabulary, path)


def path_reason(spec: PairSpec) -> str | None:
    """Why a pair with one fingerprint is mapped, or has not been compared."""
    if spec.path not in ("ids", "mapped"):
        return None
    if spec.target_vocabulary is None:
        return "special tokens are not compared without the target's vocabulary"
    theirs = spec.tail.vocabulary(spec.engine)
    if theirs.vocabulary is None:
        return f"special tokens are not compared without its vocabulary: {theirs.problem}"
    return difference(spec.target_vocabulary, theirs.vocabulary)


class DrafterPair:
    def __init__(
        self,
        spec: PairSpec,
        planner: Planner,
        target: Hashable,
        target_prefill: Callable[[], float | None],
    ) -> None:
        self.spec = spec
        self.tail = spec.tail
        self.sequences: set[int] = set()
        self._planner, self._target, self._target_prefill = planner, target, target_prefill
        self._drafter = build_drafter(
            spec.engine,
            spec.path,
            spec.target_vocabulary,
            spec.tail_vocabulary,
            compressor=spec.compressor,
            prefill=self.tail.prefill,
            chunk_seconds=self._chunk_seconds,
            draft_steps=lambda: self.tail.config.limits.draft_steps,
            throughputs=self._throughputs,
        )

    def capacity(self) -> TailCapacity:
        tail = self.tail
        max_sequences, tokens = tail.queue.scheduler.room(self._target)
        on_trial = tail.breaker.state == "trial"
        return TailCapacity(
            tail.url,
            1 if on_trial else max_sequences,
            tokens,
            self.spec.engine.facts.window,
            busy=tail.queue.busy or on_trial,
            shared=tail.queue.shared,
            draining=tail.config.lend == "drain",
            max_rows=self.spec.engine.facts.max_rows if self.spec.path == "ids" else 0,
        )

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self.sequences.add(sequence)
        self._drafter.open(sequence, prompt, cache_salt)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        return await self._drafter.draft(requests)

    def close(self, sequence: int) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
            self._drafter.close(sequence)

    def end(self) -> None:
        for sequence in list(self.sequences):
            self.close(sequence)
        self.tail.queue.demand(self._target, 0)

    def _chunk_seconds(self) -> float:
        return SHARED_CHUNK_SECONDS if self.tail.queue.shared else IDLE_CHUNK_SECONDS

    def _throughputs(self) -> Throughputs:
        time = self._planner.tail(self.tail.url).time
        return Throughputs(
            tail_prefill=self.tail.prefill.rate,
            target_prefill=self._target_prefill(),
            target_step=self._planner.usual_step or None,
            tail_token=time.predict(1, 4) / 4 or None,
            cache_tokens=self.tail.queue.scheduler.room(self._target)[1],
            lookup=self._planner.looks_up,
        )
