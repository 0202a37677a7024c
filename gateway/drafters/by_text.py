"""Drafts in the target's tokens from a tail that takes and gives only text."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from ..vocabulary.base import Vocabulary
from ..vocabulary.bridge import Bridge, to_text, to_vocabulary
from ..vocabulary.excerpt import Excerpt
from ..vocabulary.healing import encode_draft, hold_back, spent_on
from ..vocabulary.incremental import Spelling
from ..vocabulary.together import together
from .base import Completion, DraftRejected, Engine, Guess, Request

MAX_REFUSALS = 4  # in a row; after these, the length is not what the tail minds
LONGEST_TOKEN = 128  # characters


@dataclass(slots=True)
class _Stream:
    prompt: Sequence[int]
    cache_salt: str | None
    excerpt: Excerpt
    spelling: Spelling | None = None
    refusals: int = 0


class ByText:
    """`tail` is the tail's vocabulary, where the config names one: it may bring a template."""

    def __init__(
        self,
        engine: Engine,
        target: Vocabulary,
        tail: Vocabulary | None = None,
        window: int | None = None,
    ) -> None:
        self._engine, self._target, self._tail = engine, target, tail
        self._window = window or engine.facts.window
        self._streams: dict[int, _Stream] = {}
        self._bridge: Bridge | None = None
        self._learning = asyncio.Lock()

    def open(self, stream: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        self._streams[stream] = _Stream(prompt, cache_salt, Excerpt(self._window))

    def close(self, stream: int) -> None:
        self._streams.pop(stream, None)

    async def draft(self, requests: Sequence[Request]) -> list[Guess]:
        return await together(self._draft(self._streams.get(r.stream), r) for r in requests)

    async def _draft(self, state: _Stream | None, request: Request) -> Guess:
        if state is None:
            return Guess(())
        async with self._learning:
            bridge = self._bridge = self._bridge or await self._learn()
        if state.spelling is None:
            lead = await bridge.prompt(state.prompt)
            state.spelling, state.prompt = Spelling(bridge, state.prompt, lead), ()
        state.spelling.follow(request.continuation)
        context = state.spelling.context()
        count = min(request.count, max(1, self._window // 16))
        text, held = hold_back(state.excerpt.of(state.spelling.text), bridge.habits, as_text=True)
        if not text:
            return Guess(())
        count += spent_on(held)
        try:
            completion = await self._engine.complete(text, count, state.cache_salt)
        except DraftRejected:
            state.refusals += 1
            if state.refusals > MAX_REFUSALS:
                raise
            state.excerpt.shrink(state.spelling.text)
            return Guess((), reading=True)
        state.refusals = 0
        pieces, confidences = _pieces(completion, count, bridge)
        ids, confidences = await encode_draft(self._target, context, held, pieces, confidences)
        return Guess(ids[: request.count], confidences[: request.count], usage=completion.usage)

    async def _learn(self) -> Bridge:
        if self._tail:
            return await to_vocabulary(self._target, self._tail)

        async def count(text: str) -> int:
            return (await self._engine.complete(text, 1, None)).usage.prompt

        return await to_text(self._target, self._engine.render, count)


def _pieces(
    completion: Completion, count: int, bridge: Bridge
) -> tuple[list[bytes], tuple[float, ...]]:
    text, given = completion.text[: count * LONGEST_TOKEN], completion.pieces[:count]
    # Pieces that split a character, or that are in a tokenizer's own alphabet, are of no use.
    if given and "".join(piece[:LONGEST_TOKEN] for piece, _ in given).startswith(text):
        texts, confidences = [piece[:LONGEST_TOKEN] for piece, _ in given], [p for _, p in given]
    else:
        texts, confidences = [text], []
    pieces = bridge.back([piece.encode(errors="replace") for piece in texts])
    # A server stops early at the end of the turn, and leaves that token out.
    if 0 < completion.usage.generated < count and bridge.turn_end not in pieces:
        pieces.append(bridge.turn_end)
        confidences += [min(confidences)] if confidences else []
    return pieces, tuple(confidences)
