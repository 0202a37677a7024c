"""Keeps a growing text inside the window of a tail whose tokens cannot be counted."""

from bisect import bisect_left
from string import ascii_letters

from spectre.gateway.vocabulary.incremental import cut_before

# Shares of the window: what a text may fill, what it fills after a cut, and its head. The gap
# between the first two is for the answer, since each cut costs the tail a prefill.
FULL, FILL, HEAD = 0.9, 0.7, 0.175
SHRINK = 0.6
LETTERS_A_TOKEN = 3  # English has over four
_LETTERS = ascii_letters.encode()


def estimate(text: bytes) -> float:
    """On the high side: every other byte is a token, but for a space before a word."""
    others = text.translate(None, _LETTERS)
    lone_spaces = max(0, text.count(b" ") - 2 * text.count(b"  "))
    return (len(text) - len(others)) / LETTERS_A_TOKEN + len(others) - lone_spaces


class Excerpt:
    """The head of the text, and all from one place on. That place moves seldom, and far."""

    def __init__(self, window: int) -> None:
        self._window = float(window)
        self._head = self._resume = 0

    def of(self, text: bytes) -> bytes:
        if self._resume >= len(text):  # rolled back past the cut
            self._head = self._resume = 0
        # A text with more bytes than this is too long whatever it holds.
        most = int(2 * LETTERS_A_TOKEN * self._window)
        if len(text) - self._resume > most or estimate(self._shown(text)) > FULL * self._window:
            self._cut(text, most)
        return self._shown(text)

    def shrink(self, text: bytes) -> None:
        """After the tail has refused what it was shown of this text."""
        self._window = SHRINK * min(self._window, estimate(self._shown(text)))

    def _shown(self, text: bytes) -> bytes:
        return text[: self._head] + text[self._resume :]

    def _cut(self, text: bytes, most: int) -> None:
        def reach(share: float, part: bytes) -> int:
            """To within a sixty-fourth, since each try reads the text."""
            sizes = range(0, len(part), 1 + len(part) // 64)
            first_over = bisect_left(sizes, share * self._window, key=lambda n: estimate(part[:n]))
            return sizes[max(0, first_over - 1)] if sizes else 0

        self._head = cut_before(text, 0, reach(HEAD, text[: int(most * HEAD)]))
        start = len(text) - max(1, reach(FILL - HEAD, text[-int(most * FILL) - 1 :][::-1]))
        word = text.find(b" ", start, start + 32)
        self._resume = max(self._head, start if word < 0 else word)
