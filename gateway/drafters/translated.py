"""Drafts in the target's tokens from a tail that has another vocabulary, or takes only text."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..vocabulary.base import Vocabulary
from ..vocabulary.bridge import Bridge, to_vocabulary
from ..vocabulary.healing import encode_draft, spent_on
from ..vocabulary.incremental import Encoding, Spelling, encode_settled
from ..vocabulary.together import together
from .base import Drafter, DrafterError, Guess, Request
from .by_text import ByText

__all__ = ["ByText", "Translated"]

MAX_STRETCH = 3  # tokens of the tail's that are drafted for one of the target's


@dataclass(slots=True)
class _Stream:
    prompt: Sequence[int]
    cache_salt: str | None
    spelling: Spelling | None = None  # None until the prompt has been passed on
    encoding: Encoding = field(default_factory=Encoding)


@dataclass(frozen=True, slots=True)
class _Ask:
    state: _Stream
    bridge: Bridge
    request: Request  # in the tail's tokens
    held: bytes
    context: bytes
    count: int  # in the target's


class Translated:
    """A drafter in the target's ids around one in the tail's."""

    def __init__(self, drafter: Drafter, target: Vocabulary, tail: Vocabulary) -> None:
        self._drafter, self._target, self._tail = drafter, target, tail
        self._streams: dict[int, _Stream] = {}
        self._bridge: Bridge | None = None
        self._learning = asyncio.Lock()

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._streams[stream] = _Stream(prompt, cache_salt)

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._drafter.close(stream)

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        prepared = await together(self._ask(self._streams.get(r.stream), r) for r in requests)
        # A stream may have been closed, or opened anew, meanwhile.
        asks = [a for a in prepared if a and self._streams.get(a.request.stream) is a.state]
        guesses = await self._drafter.draft([ask.request for ask in asks]) if asks else []
        if len(guesses) != len(asks):
            raise DrafterError(f"it gave {len(guesses)} guesses for {len(asks)} requests")
        guesses = await together(map(self._back, asks, guesses))
        by_stream = {ask.request.stream: guess for ask, guess in zip(asks, guesses, strict=True)}
        return [by_stream.get(request.stream, Guess(())) for request in requests]

    async def _ask(self, state: _Stream | None, request: Request) -> _Ask | None:
        if state is None:
            return None
        async with self._learning:
            bridge = self._bridge = self._bridge or await to_vocabulary(self._target, self._tail)
        if state.spelling is None:
            text = await bridge.prompt(state.prompt)
            ids, loose = await encode_settled(self._tail, text)
            if self._streams.get(request.stream) is not state:
                return None
            if not text.startswith(b"".join(self._tail.spell(self._tail.start))):
                ids[:0] = self._tail.start
            self._drafter.open(request.stream, ids, state.cache_salt)
            state.spelling, state.prompt = Spelling(bridge, state.prompt, loose), ()
        spelling, encoding = state.spelling, state.encoding
        encoding.take_back(spelling.follow(request.continuation))
        ids, held = await encoding.follow(self._tail, spelling.text, bridge.habits)
        # A tail whose tokens are shorter in this answer needs more of them for the same draft.
        stretch = min(max(1, len(ids) / (len(request.continuation) + 16)), MAX_STRETCH)
        theirs = Request(request.stream, ids, round(request.count * stretch) + spent_on(held))
        return _Ask(state, bridge, theirs, held, spelling.context(), request.count)

    async def _back(self, ask: _Ask, guess: Guess) -> Guess:
        pieces = ask.bridge.back(await self._tail.look_up(guess.tokens[: ask.request.count]))
        ids, confidences = await encode_draft(
            self._target, ask.context, ask.held, pieces, guess.confidences
        )
        return replace(guess, tokens=ids[: ask.count], confidences=confidences[: ask.count])
