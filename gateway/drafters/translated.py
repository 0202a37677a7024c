"""Drafts in the target's tokens from a tail that has another vocabulary."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.common import draft_by_sequence
from spectre.gateway.failures.tasks import gather_or_cancel
from spectre.gateway.speculation.drafts import NO_DRAFT, DraftRequest, DraftResult
from spectre.gateway.vocabulary.base import Vocabulary, as_drafter_error
from spectre.gateway.vocabulary.bridge import Bridge, to_vocabulary
from spectre.gateway.vocabulary.healing import (
    MergeRules,
    carry_runners_up,
    encode_draft,
    learn_merge_rules,
    tokens_to_rewrite,
)
from spectre.gateway.vocabulary.incremental import IncrementalIds, IncrementalText, encode_settled
from spectre.gateway.vocabulary.prompts import Prompt, Prompts

MAX_TOKEN_RATIO = 3  # tokens of the tail's that are drafted for one of the target's


@dataclass(frozen=True, slots=True)
class _TailPrompt:
    """A prompt as the tail has it."""

    ids: Sequence[int]
    loose: bytes  # its end, which is tokenized together with the answer
    undecided: bool


@dataclass(slots=True)
class _State:
    prompt: Prompt[_TailPrompt]
    cache_salt: str | None
    decoded: IncrementalText | None = None  # None until the prompt has been passed on
    encoded: IncrementalIds = field(default_factory=IncrementalIds)


@dataclass(frozen=True, slots=True)
class _TailRequest:
    """A translated request, with what is needed to translate its draft back."""

    state: _State
    bridge: Bridge
    request: DraftRequest  # in the tail's tokens
    held: bytes
    context: bytes
    count: int  # in the target's


class Translated:
    """A drafter in the target's ids around one in the tail's."""

    def __init__(self, drafter: Drafter, target: Vocabulary, tail: Vocabulary) -> None:
        self._drafter, self._target, self._tail = drafter, target, tail
        self._sequences: dict[int, _State] = {}
        self._prompts = Prompts(self._convert)
        self._learnt: tuple[Bridge, MergeRules] | None = None
        self._learning = asyncio.Lock()

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._sequences[sequence] = _State(self._prompts.share(prompt, cache_salt), cache_salt)

    def close(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)
        self._drafter.close(sequence)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        states = [self._sequences.get(request.sequence) for request in requests]
        with as_drafter_error():
            prepared = await gather_or_cancel(map(self._translate, states, requests))
            # A sequence may have been closed, or opened anew, meanwhile.
            jobs = {
                job.request.sequence: job
                for job in prepared
                if job and self._sequences.get(job.request.sequence) is job.state
            }
            sent = [job.request for job in jobs.values()]
            theirs = await draft_by_sequence(self._drafter, sent) if sent else {}
            ours = await gather_or_cancel(map(self._translate_back, jobs.values(), theirs.values()))
        results = dict(zip(jobs, ours, strict=True))
        return [results.get(request.sequence, NO_DRAFT) for request in requests]

    async def _translate(self, state: _State | None, request: DraftRequest) -> _TailRequest | None:
        if state is None:
            return None
        bridge, rules = self._learnt or await self._learn()
        if state.decoded is None:
            start = await state.prompt.converted()
            if self._sequences.get(request.sequence) is not state:
                return None
            self._drafter.open(request.sequence, start.ids, state.cache_salt)
            state.decoded = IncrementalText(bridge, state.prompt.ids, start.loose, start.undecided)
        decoded, encoded = state.decoded, state.encoded
        encoded.roll_back(decoded.follow(request.continuation))
        ids, held = await encoded.follow(self._tail, decoded.text, rules)
        # A tail whose tokens are shorter in this answer needs more of them for the same draft.
        ratio = min(max(1, len(ids) / (request.length + 16)), MAX_TOKEN_RATIO)
        count = round(request.count * ratio) + tokens_to_rewrite(held)
        settled = encoded.settled(decoded.end_of(request.settled))
        theirs = DraftRequest.of(request.sequence, ids, count, settled, request.brief)
        return _TailRequest(state, bridge, theirs, held, decoded.context(), request.count)

    async def _translate_back(self, job: _TailRequest, result: DraftResult) -> DraftResult:
        tokens = result.tokens[: job.request.count]
        seconds = result.runners_up[: job.request.count]
        spelled = await self._tail.look_up([*tokens, *(token for token, _ in seconds)])
        pieces = job.bridge.back(spelled[: len(tokens)])
        ids, confidences = await encode_draft(
            self._target, job.context, job.held, pieces, result.confidences
        )
        ids, confidences = ids[: job.count], confidences[: job.count]
        others = [
            (job.bridge.backward.get(piece, piece), probability)
            for piece, (_, probability) in zip(spelled[len(tokens) :], seconds, strict=True)
        ]
        runners_up = carry_runners_up(self._target, ids, job.held, pieces, others)
        return structs.replace(result, tokens=ids, confidences=confidences, runners_up=runners_up)

    async def _convert(self, prompt: Sequence[int]) -> _TailPrompt:
        bridge, _ = await self._learn()
        text, undecided = await bridge.text(prompt)
        ids, loose = await encode_settled(self._tail, text)
        if not text.startswith(b"".join(self._tail.spell(self._tail.start))):
            ids[:0] = array("I", self._tail.start)
        return _TailPrompt(ids, loose, undecided)

    async def _learn(self) -> tuple[Bridge, MergeRules]:
        async def count(text: str) -> int:
            return len(await self._tail.encode(text))

        async with self._learning:
            if self._learnt is None:
                await self._target.index()
                rules = await learn_merge_rules(self._target, count)
                self._learnt = await to_vocabulary(self._target, self._tail), rules
            return self._learnt
