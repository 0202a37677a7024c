"""Drafts from a tail with the target's ids for text, but other special tokens or template."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from msgspec import structs

from spectre.gateway.engines.base import Drafter
from spectre.gateway.engines.common import draft_by_sequence
from spectre.gateway.failures.tasks import gather_or_cancel
from spectre.gateway.speculation.drafts import NO_DRAFT, DraftRequest, DraftResult
from spectre.gateway.vocabulary.base import Vocabulary, as_drafter_error
from spectre.gateway.vocabulary.id_map import IdMap, learn_id_map
from spectre.gateway.vocabulary.prompts import Prompt, Prompts


@dataclass(slots=True)
class _State:
    prompt: Prompt[tuple[Sequence[int], bool]]
    cache_salt: str | None
    opened: bool = False  # on the tail
    undecided: bool = False
    settled: int = 0  # tokens of the answer
    ids: list[int] = field(default_factory=list)  # the tail's, for those

    def map_request(self, request: DraftRequest, id_map: IdMap) -> DraftRequest:
        answer, settled = request.continuation, request.settled
        if settled < self.settled:
            self.settled, self.ids = 0, []
        self.ids += self._map(answer, self.settled, settled, id_map) if settled else []
        self.settled = settled
        draft = self._map(answer, settled, len(answer), id_map)
        return structs.replace(
            request, answer=self.ids, settled=len(self.ids), draft=draft, forks=()
        )

    def _map(self, answer: Sequence[int], start: int, end: int, id_map: IdMap) -> list[int]:
        closes = not start and self.undecided and id_map.bridge.skips_thinking(answer)
        return [*chain(id_map.closed if closes else (), *id_map.forward.of(answer, start, end))]


class Mapped:
    """A drafter in the target's ids around one in the tail's."""

    def __init__(self, drafter: Drafter, target: Vocabulary, tail: Vocabulary) -> None:
        self._drafter, self._target, self._tail = drafter, target, tail
        self._sequences: dict[int, _State] = {}
        self._prompts = Prompts(self._convert)
        self._map: IdMap | None = None
        self._learning = asyncio.Lock()

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._sequences[sequence] = _State(self._prompts.share(prompt, cache_salt), cache_salt)

    def close(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)
        self._drafter.close(sequence)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        states = [(r, state) for r in requests if (state := self._sequences.get(r.sequence))]
        if new := [(request.sequence, state) for request, state in states if not state.opened]:
            with as_drafter_error():
                await gather_or_cancel(self._open(sequence, state) for sequence, state in new)
            # A sequence may have been closed, or opened anew, meanwhile.
            states = [(r, state) for r, state in states if self._sequences.get(r.sequence) is state]
        if not (states and (id_map := self._map)):
            return [NO_DRAFT for _ in requests]
        mapped = [state.map_request(request, id_map) for request, state in states]
        results = await draft_by_sequence(self._drafter, mapped)
        return [_map_back(results.get(r.sequence, NO_DRAFT), id_map.backward) for r in requests]

    async def _open(self, sequence: int, state: _State) -> None:
        ids, state.undecided = await state.prompt.converted()
        if self._sequences.get(sequence) is state:
            self._drafter.open(sequence, ids, state.cache_salt)
            state.opened = True

    async def _convert(self, prompt: Sequence[int]) -> tuple[Sequence[int], bool]:
        async with self._learning:
            self._map = self._map or await learn_id_map(self._target, self._tail)
        return await self._map.prompt(prompt)


def _map_back(result: DraftResult, backward: dict[int, int | None]) -> DraftResult:
    """A draft ends at a token that the target lacks. Such a second choice gets probability 0."""
    if backward.keys().isdisjoint(chain(result.tokens, (token for token, _ in result.runners_up))):
        return result
    tokens: list[int] = []
    for token in result.tokens:
        if (ours := backward.get(token, token)) is None:
            break
        tokens.append(ours)
    runners_up = []
    for first, (token, probability) in zip(tokens, result.runners_up, strict=False):
        ours = backward.get(token, token)
        runners_up.append((first, 0.0) if ours is None else (ours, probability))
    confidences = result.confidences[: len(tokens)]
    return structs.replace(
        result, tokens=tuple(tokens), confidences=confidences, runners_up=tuple(runners_up)
    )
