"""Gets an engine's vocabulary: from files where there are some, else from the engine itself."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from spectre.engine_patches.protocol import FINGERPRINT_TEXT

from ..drafters.base import DrafterError, Engine
from .base import Message, Vocabulary, VocabularyError
from .files import MAX_TOKENS, Wanted
from .local import Local, read_files
from .routes import Table

KEPT = 8  # vocabularies of each kind that wait for another replica

T = TypeVar("T")


class _Shared(Generic[T]):
    """Loads each thing once, however many ask at a time. A failure is not kept."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, T] = {}
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: Hashable, load: Callable[[], Awaitable[T]]) -> T:
        async with self._locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
            self._kept[key] = value = self._kept.pop(key) if key in self._kept else await load()
            if len(self._kept) > KEPT:
                del self._kept[next(iter(self._kept))]
            return value


_locals, _tables = _Shared[Local](), _Shared[Table]()


async def load_vocabulary(source: str | None, engine: Engine) -> Vocabulary:
    """`source` is a file, a folder, a hub name or tiktoken:ENCODING. Raises VocabularyError."""
    facts = engine.facts
    if source is not None:
        return await _from_files(Wanted(source, facts.fingerprint, download=True), engine)
    if facts.fingerprint is None:
        raise VocabularyError("the engine does not tokenize: set this model's tokenizer")
    if facts.model and ":" not in facts.model:  # an engine's word never starts a download
        with contextlib.suppress(VocabularyError):
            return await _from_files(Wanted(facts.model, facts.fingerprint, download=False), engine)
    try:
        key = facts.fingerprint, facts.vocab_size, facts.model, facts.kind
        table = await _tables.get(key, partial(_learn, engine))
    except DrafterError as error:
        raise VocabularyError(f"the engine does not give its vocabulary: {error}") from None
    return Vocabulary(
        table.pieces,
        frozenset(table.special),
        tokenize=engine.tokenize,
        render=engine.render,
        end=table.end,
        anchor=table.anchor,
        fetch=None if facts.kind == "sglang" else partial(table.fetch, engine),
    )


async def _from_files(wanted: Wanted, engine: Engine) -> Vocabulary:
    local = await _locals.get(wanted, partial(read_files, wanted))
    found = local.found

    async def render(messages: Sequence[Message]) -> str | None:
        """The engine comes first, since it may have been started with another template."""
        with contextlib.suppress(DrafterError):
            if text := await engine.render(messages):
                return text
        return await local.render(messages)

    return Vocabulary(
        found.pieces,
        found.special,
        tokenize=local.tokenize,
        render=render,
        start=found.start,
        end=found.end,
        anchor=found.anchor,
    )


async def _learn(engine: Engine) -> Table:
    if not 0 < engine.facts.vocab_size <= MAX_TOKENS:
        raise VocabularyError(f"the engine claims {engine.facts.vocab_size} tokens")
    table = Table(engine.facts.vocab_size)
    await table.begin(engine)
    sample = await engine.tokenize(FINGERPRINT_TEXT.partition("\n")[0])
    await table.fetch(engine, sample)
    if not any(table.pieces[token] for token in sample if 0 <= token < len(table.pieces)):
        raise VocabularyError("the engine's detokenize route gives no text")
    # Only SGLang decodes many runs in one call.
    await (table.fetch_all if engine.facts.kind == "sglang" else table.fetch_markers)(engine)
    return table
