"""A model's tokens as bytes, and its way of turning text and messages into them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.vocabulary.template import Template

Message = Mapping[str, Any]

# Text that merges with nothing. Put first, it takes the space that SentencePiece adds to a text.
ANCHOR = "\N{SNOWMAN}"
LOST = "\N{REPLACEMENT CHARACTER}"  # what decoding leaves of a part of a character
INDEXED = 8192  # pieces between two turns of the event loop


class Render(Protocol):
    async def __call__(
        self, messages: Sequence[Message], thinking: bool | None = None
    ) -> str | None: ...


class VocabularyError(Exception):
    """The text names the cause, and holds nothing of any prompt."""


@contextlib.contextmanager
def as_drafter_error() -> Iterator[None]:
    """Turns a VocabularyError into the one kind of error that a drafter may raise."""
    try:
        yield
    except VocabularyError as error:
        raise DrafterError(str(error)) from None


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """One model's tokens, tokenizer and chat template."""

    # By id. A special token is written out, and an id with no text is empty. The model's own
    # table may be padded further.
    pieces: Sequence[bytes]
    special: frozenset[int]
    tokenize: Callable[[str], Awaitable[list[int]]] = field(kw_only=True)  # as Engine.tokenize
    render: Render = field(kw_only=True)  # as Engine.render
    start: tuple[int, ...] = ()  # what goes before a plain text
    end: int | None = None  # the end of a text
    anchor: tuple[int, ...] = ()  # the ids of ANCHOR, where a text gains a leading space
    # Fills in `pieces`, for an engine that is too slow to be asked for all of them.
    fetch: Callable[[Sequence[int]], Awaitable[None]] | None = None
    added: frozenset[int] = frozenset()  # outside the trained vocabulary, special or not
    template: Template | None = None
    # As Local.render_with, where the vocabulary comes from files.
    render_locally: Callable[..., Awaitable[str | None]] | None = None
    ids: dict[bytes, int] = field(default_factory=dict)  # by piece, once `index` has run

    @property
    def marked(self) -> frozenset[int]:
        """The tokens that two models with one fingerprint may differ in."""
        return self.special | self.added

    async def index(self) -> None:
        """Fills `ids`, which the vocabularies of a model's replicas share."""
        for first in range(0, len(self.pieces), INDEXED):
            part = self.pieces[first : first + INDEXED]
            self.ids.update(zip(part, range(first, first + INDEXED), strict=False))
            await asyncio.sleep(0)

    def spell(self, ids: Iterable[int]) -> list[bytes]:
        pieces = self.pieces
        size = len(self.pieces)
        return [pieces[token] if 0 <= token < size else b"" for token in ids]

    async def look_up(self, ids: Sequence[int]) -> list[bytes]:
        """As `spell`, also for pieces that have yet to be fetched."""
        if self.fetch:
            await self.fetch(ids)
        return self.spell(ids)

    async def encode(self, text: str) -> list[int]:
        """The ids of a text that goes on from another, so no space is added before it."""
        if not text:
            return []
        if self.anchor:
            ids = await self.tokenize(ANCHOR + text)
            if tuple(ids[: len(self.anchor)]) == self.anchor:
                return ids[len(self.anchor) :]
        return await self.tokenize(text)
