"""Follows an answer as it grows and is rolled back, at a cost that its length does not change."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter

from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.bridge import Bridge
from spectre.gateway.vocabulary.healing import MergeRules, encode_open, hold_back

COMPARED = 320  # tokens; more than a draft can have, so more than a rollback takes back
CONTEXT = 8  # tokens of the target's that a draft is tokenized with
CHUNK, REACH, LOOSE = 16384, 512, 96  # bytes: tokenized at once, searched for a cut, left open
# No token spans the start of a word, or the end of a Chinese clause.
_LAST_CUT = re.compile(
    rb".*(?:(?<=\S)(?= \S)|(?<=[\xe4-\xe9]..)(?=\xef\xbc\x8c|\xe3\x80[\x81\x82]))", re.DOTALL
)


class IncrementalText:
    """The text that the tail is to see: `head`, and then the continuation."""

    def __init__(self, bridge: Bridge, prompt: Sequence[int], head: bytes, undecided: bool) -> None:
        self.text = bytearray(head)
        self._undecided = undecided
        self._bridge = bridge
        self._before = list(prompt[-CONTEXT:])
        self._ids: list[int] = []
        self._ends = array("Q", [len(head)])  # of the text, after each count of tokens

    def follow(self, continuation: Sequence[int]) -> int:
        """Returns how many bytes of the text have stayed."""
        kept = self._common_prefix(continuation)
        stayed = self._ends[kept]
        new = continuation[kept:]
        closes = not kept and self._undecided and self._bridge.skips_thinking(continuation)
        closed = self._bridge.template.closed if closes else b""
        pieces = self._bridge.forward.of(continuation, kept)
        self._ids[kept:] = new
        self.text[stayed:] = closed + b"".join(pieces)
        self._ends[kept:] = array("Q", accumulate(map(len, pieces), initial=stayed + len(closed)))
        self._ends[kept] = stayed
        return stayed

    def end_of(self, count: int) -> int:
        """The bytes of the text up to so many tokens of the continuation."""
        return self._ends[min(count, len(self._ids))]

    def context(self) -> bytes:
        """Returns the last word or so, as the target has it."""
        ids = (self._before + self._ids[-CONTEXT:])[-CONTEXT:]
        text = b"".join(self._bridge.target.spell(ids))
        cut = _LAST_CUT.match(text)
        return text[cut.end() :] if cut else text

    def _common_prefix(self, continuation: Sequence[int]) -> int:
        end = min(len(self._ids), len(continuation))
        while True:
            start = max(0, end - COMPARED)
            old, new = self._ids[start:end], list(continuation[start:end])
            if old == new:
                return end
            same = common_length(old, new)
            end = start + same
            if same >= CONTEXT:
                return end


class IncrementalIds:
    """The answer in the tail's ids. Those before the last cut never change, so its cache hits."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._cuts = [(0, 0)]  # bytes, and ids, before each

    def roll_back(self, stayed: int) -> None:
        del self._cuts[self._last_cut(stayed) + 1 :]
        del self.ids[self._cuts[-1][1] :]

    def settled(self, size: int) -> int:
        """How many ids stay as they are, as long as so many bytes of the text do."""
        return self._cuts[self._last_cut(size)][1]

    def _last_cut(self, size: int) -> int:
        # A cut also rests on the character after it.
        return max(0, bisect_right(self._cuts, size - 4, key=itemgetter(0)) - 1)

    async def follow(
        self, tail: Vocabulary, text: bytearray, rules: MergeRules
    ) -> tuple[list[int], bytes]:
        """The ids, and the end of the text that they leave out."""
        loose = bytes(text[self._cuts[-1][0] :])
        if len(loose) > LOOSE:
            end = len(text)
            ids, loose = await encode_settled(tail, loose)
            if ids:
                self.ids += ids
                self._cuts.append((end - len(loose), len(self.ids)))
        shown, held = hold_back(loose, rules, as_text=False)
        return self.ids + await encode_open(tail, shown), held


async def encode_settled(vocabulary: Vocabulary, text: bytes) -> tuple["array[int]", bytes]:
    """The ids that no further text can change, and the text after them."""
    ids = array("I")
    start = 0
    while True:
        # The last bytes stay out, since they may be held back.
        end = min(start + CHUNK, len(text) - 8)
        cut = cut_before(text, start, end)
        ids.extend(await vocabulary.encode(text[start:cut].decode(errors="replace")))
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
