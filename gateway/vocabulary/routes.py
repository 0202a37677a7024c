"""Learns a vocabulary from an engine's tokenize and detokenize routes.

The routes speak text, and hide two things: the space before a text's first token, and bytes that
are only a part of a character. So each token is decoded between others that bring those out.
"""

import contextlib
import re
from collections.abc import Iterable, Sequence
from itertools import product

from spectre.gateway.engines.base import DraftRejected, Engine
from spectre.gateway.vocabulary.base import ANCHOR, LOST
from spectre.gateway.vocabulary.template import BOS

BATCH = 1024  # runs in a call: an engine decodes them on the loop that streams its answers

ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# No route says which tokens are special. Ordinary ones do not have brackets around a word.
SPECIAL = re.compile(rb"<[^\s<>]*[A-Za-z][^\s<>]*>|\[/?[A-Z_]{3,}\]")
# Rare characters of four bytes, which a vocabulary is likely to spell byte by byte. Some first
# bytes allow only a high byte after them and some only a low one, so these end in both kinds.
RARE = [bytes([0xF0, 0xB1 + n, 0xB1 + n, 0x81 + n]).decode() for n in range(15)]


class Table:
    """The tokens that have been fetched so far. The replicas of a model share it."""

    def __init__(self, size: int) -> None:
        self.pieces = [b""] * size
        self.special: set[int] = set()
        self.anchor: tuple[int, ...] = ()
        self.start: tuple[int, ...] = ()
        self.end: int | None = None
        self.ids: dict[bytes, int] = {}  # as Vocabulary.ids
        self._known = bytearray(size)
        self._before: tuple[int, ...] = ()
        self._before_text = ""
        self._bytes: list[int] = []  # the ids of the four bytes of a rare character

    async def begin(self, engine: Engine) -> None:
        self._before = tuple(await engine.tokenize("a"))
        self._before_text = (await _decode(engine, [self._before]))[0]
        for character in RARE:
            ids = (await engine.tokenize(character))[-4:]
            if len(ids) == 4 and ids[0] != ids[1] == ids[2] != ids[3]:
                self._bytes = ids
                break
        if (await _decode(engine, [self._before * 2]))[0].endswith(" a"):
            self.anchor = tuple(await engine.tokenize(ANCHOR))
        self.end = next(iter(await self._first_token(engine, ENDS)), None)
        if engine.facts.kind == "llama.cpp":  # it leaves BOS out of a template, and out of ids
            self.start = await self._first_token(engine, map(bytes.decode, BOS))

    async def _first_token(self, engine: Engine, names: Iterable[str]) -> tuple[int, ...]:
        """The id of the first name that is one token, if there is such a name."""
        for name in names:
            ids = await engine.tokenize(name)
            if len(ids) == 1 and 0 <= ids[0] < len(self.pieces):
                await self.fetch(engine, ids)
                return (ids[0],)
        return ()

    async def fetch_all(self, engine: Engine) -> None:
        for first in range(0, len(self.pieces), BATCH):
            await self.fetch(engine, range(first, first + BATCH))

    async def fetch(self, engine: Engine, ids: Sequence[int]) -> None:
        known = self._known
        wanted = [i for i in dict.fromkeys(ids) if 0 <= i < len(known) and not known[i]]
        texts = dict(zip(wanted, await self._after(engine, [(i,) for i in wanted]), strict=True))
        found = {token: text.encode() for token, text in texts.items() if LOST not in text}
        found |= await self._parts(engine, {i: t for i, t in texts.items() if LOST in t})
        for token in wanted:
            self.pieces[token] = found.get(token, b"")
            known[token] = True
            if SPECIAL.fullmatch(self.pieces[token]):
                self.special.add(token)

    async def _parts(self, engine: Engine, texts: dict[int, str]) -> dict[int, bytes]:
        """Tries known bytes before and after each token until all its characters are whole."""
        found: dict[int, bytes] = {}
        for filler, after, before in product(self._bytes[2:], range(4), range(4)):
            tried = [
                token
                for token, text in texts.items()
                if token not in found
                and (not before or text.startswith(LOST * (4 - before)))
                and (not after or text.endswith(LOST))
            ]
            runs = [(*self._bytes[:before], token, *[filler] * after) for token in tried]
            for token, text in zip(tried, await self._after(engine, runs), strict=True):
                if LOST not in text:
                    whole = text.encode()
                    found[token] = whole[before : len(whole) - after]
        # What is left is the replacement character itself, or a byte that UTF-8 never uses.
        for token, text in texts.items():
            if token not in found and (await engine.tokenize(text))[-1:] == [token]:
                found[token] = text.encode()
        return found

    async def _after(self, engine: Engine, runs: Sequence[Sequence[int]]) -> list[str]:
        texts = await _decode(engine, [(*self._before, *run) for run in runs])
        return [text.removeprefix(self._before_text) for text in texts]


async def _decode(engine: Engine, runs: Sequence[Sequence[int]]) -> list[str]:
    """An engine may refuse a whole call over one id that has no token."""
    if not runs:
        return []
    with contextlib.suppress(DraftRejected):
        return await engine.detokenize(runs)
    half = len(runs) // 2
    return await _decode(engine, runs[:half]) + await _decode(engine, runs[half:]) if half else [""]
