"""Gets an engine's vocabulary: from files where there are some, else from the engine itself."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from spectre.engine_patches.protocol import FINGERPRINT_TEXT
from spectre.gateway.engines.base import DrafterError, Engine
from spectre.gateway.engines.http import ServerFault
from spectre.gateway.vocabulary.base import Message, Render, Vocabulary, VocabularyError
from spectre.gateway.vocabulary.files import MAX_TOKENS, Wanted
from spectre.gateway.vocabulary.local import Local, read_files
from spectre.gateway.vocabulary.probes import learn_template
from spectre.gateway.vocabulary.routes import Table

KEPT = 8  # vocabularies of each kind that wait for another replica
_SPACED = re.compile(r"(<[^\s<>]+>) ")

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
    try:
        if local := await _find_files(source, engine):
            return await _from_files(local, partial(_render_either, engine, local))
        return await _from_routes(engine)
    except DrafterError as error:
        raise VocabularyError(f"the engine does not give its vocabulary: {error}") from None


async def load_files(source: str) -> Vocabulary:
    """Loads a vocabulary from files alone, with no engine to check its fingerprint against."""
    local = await read_files(Wanted(source, None, download=True))
    return await _from_files(local, local.render)


async def _find_files(source: str | None, engine: Engine) -> Local | None:
    facts = engine.facts
    if source is not None:
        wanted = Wanted(source, facts.fingerprint, download=True)
        return await _locals.get(wanted, partial(read_files, wanted))
    if facts.fingerprint is None:
        raise VocabularyError("the engine does not tokenize: set this model's tokenizer")
    if facts.model and ":" not in facts.model:  # an engine's word never starts a download
        wanted = Wanted(facts.model, facts.fingerprint, download=False)
        with contextlib.suppress(VocabularyError):
            return await _locals.get(wanted, partial(read_files, wanted))
    return None


async def _from_files(local: Local, render: Render) -> Vocabulary:
    found = local.found
    return Vocabulary(
        found.pieces,
        found.special,
        tokenize=local.tokenize,
        render=render,
        start=found.start,
        end=found.end,
        anchor=found.anchor,
        added=found.added,
        template=await learn_template(render),
        render_locally=local.render_with,
        ids=local.ids,
    )


async def _from_routes(engine: Engine) -> Vocabulary:
    facts = engine.facts
    # Two models may be served from one path, and differ only in their special tokens.
    tags = template.tags if (template := await learn_template(engine.render)) else frozenset()
    key = facts.fingerprint, facts.vocab_size, facts.model, facts.kind, tags
    table = await _tables.get(key, partial(_learn, engine, tags))
    render = partial(_render, engine, bool(table.anchor))
    return Vocabulary(
        table.pieces,
        frozenset(table.special),
        tokenize=engine.tokenize,
        render=render,
        start=table.start,
        end=table.end,
        anchor=table.anchor,
        fetch=None if facts.kind == "sglang" else partial(table.fetch, engine),
        template=await learn_template(render) if table.anchor else template,
        ids=table.ids,
    )


async def _render(
    engine: Engine, spaced: bool, messages: Sequence[Message], thinking: bool | None = None
) -> str | None:
    """An engine decodes its prompt, with the spaces that SentencePiece adds to special tokens."""
    text = await engine.render(messages, thinking)
    if not (text and spaced) or (tight := _SPACED.sub(r"\1", text)) == text:
        return text
    return tight if await engine.detokenize([await engine.tokenize(tight)]) == [text] else text


async def _render_either(
    engine: Engine, local: Local, messages: Sequence[Message], thinking: bool | None = None
) -> str | None:
    """The engine comes first, since it may have been started with another template."""
    with contextlib.suppress(ServerFault):  # its template has refused. Any other error may pass
        if text := await _render(engine, bool(local.found.anchor), messages, thinking):
            return text
    return await local.render(messages, thinking)


async def _learn(engine: Engine, tags: Iterable[bytes]) -> Table:
    if not 0 < engine.facts.vocab_size <= MAX_TOKENS:
        raise VocabularyError(f"the engine claims {engine.facts.vocab_size} tokens")
    table = Table(engine.facts.vocab_size)
    await table.begin(engine)
    sample = await engine.tokenize(FINGERPRINT_TEXT.partition("\n")[0])
    await table.fetch(engine, sample)
    if not any(table.pieces[token] for token in sample if 0 <= token < len(table.pieces)):
        raise VocabularyError("the engine's detokenize route gives no text")
    if engine.facts.kind == "sglang":  # only it decodes many runs in one call
        await table.fetch_all(engine)
    elif text := b"".join(sorted(tags)).decode(errors="replace"):
        await table.fetch(engine, await engine.tokenize(text))
    return table
