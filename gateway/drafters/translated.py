"""Drafts in the target's tokens from a tail that has another vocabulary, or takes only text."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from spectre.gateway.engines.base import Drafter, DrafterError
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.bridge import Bridge, to_vocabulary
from spectre.gateway.vocabulary.healing import (
    Habits,
    carry_runners_up,
    encode_draft,
    learn_habits,
    spent_on,
)
from spectre.gateway.vocabulary.incremental import Encoding, Spelling, encode_settled
from spectre.gateway.vocabulary.prompts import Prompt, Prompts
from spectre.gateway.vocabulary.together import together

MAX_STRETCH = 3  # tokens of the tail's that are drafted for one of the target's


@dataclass(frozen=True, slots=True)
class _Lead:
    """A prompt as the tail has it."""

    ids: Sequence[int]
    loose: bytes  # its end, which is tokenized together with the answer
    undecided: bool


@dataclass(slots=True)
class _Stream:
    prompt: Prompt[_Lead]
    cache_salt: str | None
    spelling: Spelling | None = None  # None until the prompt has been passed on
    encoding: Encoding = field(default_factory=Encoding)


@dataclass(frozen=True, slots=True)
class _Ask:
    state: _Stream
    bridge: Bridge
    request: DraftRequest  # in the tail's tokens
    held: bytes
    context: bytes
    count: int  # in the target's


class Translated:
    """A drafter in the target's ids around one in the tail's."""

    def __init__(self, drafter: Drafter, target: Vocabulary, tail: Vocabulary) -> None:
        self._drafter, self._target, self._tail = drafter, target, tail
        self._streams: dict[int, _Stream] = {}
        self._prompts = Prompts(self._convert)
        self._learnt: tuple[Bridge, Habits] | None = None
        self._learning = asyncio.Lock()

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._streams[stream] = _Stream(self._prompts.share(prompt, cache_salt), cache_salt)

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        prepared = await together(self._ask(self._streams.get(r.sequence), r) for r in requests)
        # A stream may have been closed, or opened anew, meanwhile.
        asks = [a for a in prepared if a and self._streams.get(a.request.sequence) is a.state]
        guesses = await self._drafter.draft([ask.request for ask in asks]) if asks else []
        if len(guesses) != len(asks):
            raise DrafterError(f"it gave {len(guesses)} guesses for {len(asks)} requests")
        guesses = await together(map(self._back, asks, guesses))
        by_stream = {ask.request.sequence: guess for ask, guess in zip(asks, guesses, strict=True)}
        return [by_stream.get(request.sequence, DraftResult(())) for request in requests]

    async def _ask(self, state: _Stream | None, request: DraftRequest) -> _Ask | None:
        if state is None:
            return None
        bridge, habits = self._learnt or await self._learn()
        if state.spelling is None:
            lead = await state.prompt.converted()
            if self._streams.get(request.sequence) is not state:
                return None
            self._drafter.open(request.sequence, lead.ids, state.cache_salt)
            state.spelling = Spelling(bridge, state.prompt.ids, lead.loose, lead.undecided)
        spelling, encoding = state.spelling, state.encoding
        encoding.take_back(spelling.follow(request.continuation))
        ids, held = await encoding.follow(self._tail, spelling.text, habits)
        # A tail whose tokens are shorter in this answer needs more of them for the same draft.
        stretch = min(max(1, len(ids) / (len(request.continuation) + 16)), MAX_STRETCH)
        theirs = structs.replace(
            request,
            continuation=ids,
            count=round(request.count * stretch) + spent_on(held),
            settled=encoding.settled(spelling.end_of(request.settled)),
        )
        return _Ask(state, bridge, theirs, held, spelling.context(), request.count)

    async def _back(self, ask: _Ask, guess: DraftResult) -> DraftResult:
        tokens, seconds = guess.tokens[: ask.request.count], guess.runners_up[: ask.request.count]
        spelled = await self._tail.look_up([*tokens, *(token for token, _ in seconds)])
        pieces = ask.bridge.back(spelled[: len(tokens)])
        ids, confidences = await encode_draft(
            self._target, ask.context, ask.held, pieces, guess.confidences
        )
        ids, confidences = ids[: ask.count], confidences[: ask.count]
        others = [
            (ask.bridge.backward.get(piece, piece), chance)
            for piece, (_, chance) in zip(spelled[len(tokens) :], seconds, strict=True)
        ]
        runners_up = carry_runners_up(self._target, ids, ask.held, pieces, others)
        return structs.replace(guess, tokens=ids, confidences=confidences, runners_up=runners_up)

    async def _convert(self, prompt: Sequence[int]) -> _Lead:
        bridge, _ = await self._learn()
        text, undecided = await bridge.text(prompt)
        ids, loose = await encode_settled(self._tail, text)
        if not text.startswith(b"".join(self._tail.spell(self._tail.start))):
            ids[:0] = array("I", self._tail.start)
        return _Lead(ids, loose, undecided)

    async def _learn(self) -> tuple[Bridge, Habits]:
        async def count(text: str) -> int:
            return len(await self._tail.encode(text))

        async with self._learning:
            if self._learnt is None:
                await self._target.index()
                habits = await learn_habits(self._target, count)
                self._learnt = await to_vocabulary(self._target, self._tail), habits
            return self._learnt
