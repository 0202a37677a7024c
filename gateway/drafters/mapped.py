"""Drafts from a tail with the target's ids for text, but other special tokens or template."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from msgspec import structs

from spectre.gateway.engines.base import Drafter, DrafterError
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.id_map import IdMap, learn_id_map
from spectre.gateway.vocabulary.prompts import Prompt, Prompts
from spectre.gateway.vocabulary.together import together


@dataclass(slots=True)
class _Stream:
    prompt: Prompt[tuple[Sequence[int], bool]]
    cache_salt: str | None
    opened: bool = False  # on the tail
    undecided: bool = False
    settled: int = 0  # tokens of the answer
    ids: list[int] = field(default_factory=list)  # the tail's, for those

    def ask(self, request: DraftRequest, id_map: IdMap) -> DraftRequest:
        answer, settled = request.continuation, request.settled
        if settled < self.settled:
            self.settled, self.ids = 0, []
        self.ids += self._map(answer, self.settled, settled, id_map) if settled else []
        self.settled = settled
        ids = self.ids + self._map(answer, settled, len(answer), id_map)
        return structs.replace(request, continuation=ids, settled=len(self.ids))

    def _map(self, answer: Sequence[int], start: int, end: int, id_map: IdMap) -> list[int]:
        closes = not start and self.undecided and id_map.bridge.skips_thinking(answer)
        return [*chain(id_map.closed if closes else (), *id_map.forward.of(answer, start, end))]


class Mapped:
    """A drafter in the target's ids around one in the tail's."""

    def __init__(self, drafter: Drafter, target: Vocabulary, tail: Vocabulary) -> None:
        self._drafter, self._target, self._tail = drafter, target, tail
        self._streams: dict[int, _Stream] = {}
        self._prompts = Prompts(self._convert)
        self._map: IdMap | None = None
        self._learning = asyncio.Lock()

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._streams[stream] = _Stream(self._prompts.share(prompt, cache_salt), cache_salt)

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        states = [(r, state) for r in requests if (state := self._streams.get(r.sequence))]
        if new := [(request.sequence, state) for request, state in states if not state.opened]:
            await together(self._open(stream, state) for stream, state in new)
            # A stream may have been closed, or opened anew, meanwhile.
            states = [(r, state) for r, state in states if self._streams.get(r.sequence) is state]
        if not (states and (id_map := self._map)):
            return [DraftResult(()) for _ in requests]
        asks = [state.ask(request, id_map) for request, state in states]
        guesses = await self._drafter.draft(asks)
        if len(guesses) != len(asks):
            raise DrafterError(f"it gave {len(guesses)} guesses for {len(asks)} requests")
        by_stream = {
            ask.sequence: _back(guess, id_map.backward)
            for ask, guess in zip(asks, guesses, strict=True)
        }
        return [by_stream.get(request.sequence) or DraftResult(()) for request in requests]

    async def _open(self, stream: int, state: _Stream) -> None:
        ids, state.undecided = await state.prompt.converted()
        if self._streams.get(stream) is state:
            self._drafter.open(stream, ids, state.cache_salt)
            state.opened = True

    async def _convert(self, prompt: Sequence[int]) -> tuple[Sequence[int], bool]:
        async with self._learning:
            self._map = self._map or await learn_id_map(self._target, self._tail)
        return await self._map.prompt(prompt)


def _back(guess: DraftResult, backward: dict[int, int | None]) -> DraftResult:
    """A draft ends at a token that the target lacks. Such a second choice has no chance."""
    if backward.keys().isdisjoint(chain(guess.tokens, (token for token, _ in guess.runners_up))):
        return guess
    tokens: list[int] = []
    for token in guess.tokens:
        if (ours := backward.get(token, token)) is None:
            break
        tokens.append(ours)
    runners_up = []
    for first, (token, chance) in zip(tokens, guess.runners_up, strict=False):
        ours = backward.get(token, token)
        runners_up.append((first, 0.0) if ours is None else (ours, chance))
    confidences = guess.confidences[: len(tokens)]
    return structs.replace(
        guess, tokens=tuple(tokens), confidences=confidences, runners_up=tuple(runners_up)
    )
