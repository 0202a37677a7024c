"""Follows an answer as it grows and is rolled back, at a cost that its length does not change."""

import re
from array import array
from collections.abc import Sequence
from itertools import accumulate

from .base import Vocabulary, shared
from .bridge import Bridge
from .healing import Habits, encode_open, hold_back

COMPARED = 320  # tokens; more than a guess can have, so more than a rollback takes back
CONTEXT = 8  # tokens of the target's that a draft is tokenized with
CHUNK, REACH, LOOSE = 16384, 512, 96  # bytes: tokenized at once, searched for a cut, left open
# No token spans the start of a word, or the end of a Chinese clause.
_LAST_CUT = re.compile(
    rb".*(?:(?<=\S)(?= \S)|(?<=[\xe4-\xe9]..)(?=\xef\xbc\x8c|\xe3\x80[\x81\x82]))", re.DOTALL
)


class Spelling:
    """The text that the tail is to see: `lead`, and then the continuation."""

    def __init__(self, bridge: Bridge, prompt: Sequence[int], lead: bytes) -> None:
        self.text = bytearray(lead)
        self._bridge, self._before = bridge, list(prompt[-CONTEXT:])
        self._ids: list[int] = []
        self._ends = array("Q", [len(lead)])  # of the text, after each count of tokens

    def follow(self, continuation: Sequence[int]) -> int:
        """Returns how many bytes of the text have stayed."""
        kept = self._agreed(continuation)
        stayed, new = self._ends[kept], continuation[kept:]
        pieces = self._bridge.spell(new)
        self._ids[kept:], self.text[stayed:] = new, b"".join(pieces)
        self._ends[kept:] = array("Q", accumulate(map(len, pieces), initial=stayed))
        return stayed

    def context(self) -> bytes:
        """The last word or so, as the target has it."""
        ids = (self._before + self._ids[-CONTEXT:])[-CONTEXT:]
        text = b"".join(self._bridge.target.spell(ids))
        cut = _LAST_CUT.match(text)
        return text[cut.end() :] if cut else text

    def _agreed(self, continuation: Sequence[int]) -> int:
        end = min(len(self._ids), len(continuation))
        while True:
            start = max(0, end - COMPARED)
            old, new = self._ids[start:end], list(continuation[start:end])
            if old == new:
                return end
            same = shared(old, new)
            end = start + same
            if same >= CONTEXT:
                return end


class Encoding:
    """That text in the tail's ids. Those before the last cut never change, so its cache hits."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._cuts = [(0, 0)]  # bytes, and ids, before each

    def take_back(self, stayed: int) -> None:
        # A cut also rests on the character after it.
        while len(self._cuts) > 1 and self._cuts[-1][0] + 4 > stayed:
            self._cuts.pop()
        del self.ids[self._cuts[-1][1] :]

    async def follow(
        self, tail: Vocabulary, text: bytearray, habits: Habits
    ) -> tuple[list[int], bytes]:
        """The ids, and the end of the text that they leave out."""
        loose = bytes(text[self._cuts[-1][0] :])
        if len(loose) > LOOSE:
            end = len(text)
            ids, loose = await encode_settled(tail, loose)
            if ids:
                self.ids += ids
                self._cuts.append((end - len(loose), len(self.ids)))
        shown, held = hold_back(loose, habits, as_text=False)
        return self.ids + await encode_open(tail, shown), held


async def encode_settled(vocabulary: Vocabulary, text: bytes) -> tuple[list[int], bytes]:
    """The ids that no further text can change, and the text after them."""
    ids: list[int] = []
    start = 0
    while True:
        # The last bytes stay out, since they may be held back.
        end = min(start + CHUNK, len(text) - 8)
        cut = cut_before(text, start, end)
        ids += await vocabulary.encode(text[start:cut].decode(errors="replace"))
        if end < start + CHUNK:
            return ids, text[cut:]
        start = cut


def cut_before(text: bytes | bytearray, start: int, end: int) -> int:
    """A late place up to `end` where the text can be tokenized in two parts, or else `start`."""
    if found := _LAST_CUT.match(text, max(start, end - REACH), max(start, end)):
        return found.end()
    if end - start <= REACH:
        return start
    cut = end - LOOSE
    return next((at for at in range(cut, cut - 4, -1) if text[at] & 0xC0 != 0x80), cut)
