"""Free drafts: what followed the last time that a sequence's newest tokens occurred.

Tokens are held as the characters of a string, so a search is `str.rfind`: no index to build or to
store, and about a nanosecond for each token passed.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property
from sys import byteorder, maxunicode
from typing import NamedTuple, Self

from spectre.gateway.speculation.search_budget import SearchBudget

MAX_SOUGHT = 24  # tokens; a longer match is no surer
LONG_MATCH = 8  # where one of these breaks, the answer may be editing a text that it copies
RESUME_WITHIN = 64  # tokens after that place
NEAR = 2048  # tokens at the end of each text, which are searched whatever the budget
OUTPUT, PREDICTION, PROMPT, HISTORY = range(4)  # in the order of preference
_MAX_ID = (1 << 32) - 1


class SharedTokens(array):  # type: ignore[type-arg]
    """Token ids that several sequences read, and none changes."""

    @classmethod
    def of(cls, ids: Sequence[int]) -> Self:
        try:
            return cls("I", ids)
        except OverflowError:  # an engine may put an image's hash in place of its tokens
            return cls("I", [min(token, _MAX_ID) for token in ids])

    @cached_property
    def text(self) -> str:
        return _encode(self)


def as_text(tokens: Sequence[int]) -> str:
    return tokens.text if isinstance(tokens, SharedTokens) else _encode(tokens)


def _encode(tokens: Sequence[int]) -> str:
    try:
        return array("I", tokens).tobytes().decode(f"utf-32-{byteorder[0]}e", "surrogatepass")
    except (OverflowError, UnicodeDecodeError):  # ids of images, or a vast vocabulary
        return "".join(map(_character, tokens))


def _character(token: int) -> str:
    return chr(token if token <= maxunicode else maxunicode)


class Match(NamedTuple):
    """`length` tokens before `at` in that text are the context's last."""

    text: int
    at: int
    length: int
    resumed: bool = False  # just after the place where a long match broke


class Lookup:
    def __init__(
        self,
        prompt: Sequence[int],
        output: Sequence[int],
        history: str = "",
        budget: SearchBudget | None = None,
    ) -> None:
        self._budget = budget
        self._served = -1  # the budget's step at the last full search
        self._texts = [as_text(output), "", as_text(prompt), history]
        self._recent = (self._texts[PROMPT][-MAX_SOUGHT:] + self._texts[OUTPUT])[-MAX_SOUGHT:]
        self._broke: tuple[int, int] | None = None
        self.match = self._search(self._recent)  # for what has been committed

    @property
    def output(self) -> str:
        return self._texts[OUTPUT]

    @property
    def predicted(self) -> bool:
        return bool(self._texts[PREDICTION])

    def predict(self, tokens: Sequence[int]) -> None:
        """What the client expects the answer to be."""
        self._texts[PREDICTION], self._broke = as_text(tokens), (PREDICTION, 0)
        said = self.output
        if len(said) < len(tokens) and self._texts[PREDICTION].startswith(said):
            self.match = Match(PREDICTION, len(said), len(said) + LONG_MATCH)
        else:
            self.match = self._search(self._recent)

    def token(self, match: Match) -> int:
        return ord(self._texts[match.text][match.at])

    def after(self, match: Match | None, guess: Sequence[int]) -> Match | None:
        """The match once all of `guess` has followed. `match` is that before its last token."""
        if match:
            text, at, length, resumed = match
            if self.token(match) == guess[-1] and at + 1 < len(self._texts[text]):
                return Match(text, at + 1, length + 1, resumed)
        return self._search((self._recent + "".join(map(_character, guess)))[-MAX_SOUGHT:])

    def commit(self, token: int) -> None:
        match = self.match
        if match and match.length >= LONG_MATCH and self.token(match) != token:
            self._broke = match.text, match.at
        self._texts[OUTPUT] += _character(token)
        self.match = self.after(match, (token,))
        self._recent = (self._recent + _character(token))[-MAX_SOUGHT:]

    def skip(self, tokens: Sequence[int]) -> None:
        """Commits many at once."""
        self._texts[OUTPUT] += (text := as_text(tokens))
        self._recent, self._broke = (self._recent + text)[-MAX_SOUGHT:], None
        self.match = self._search(self._recent)

    def _search(self, recent: str) -> Match | None:
        best, length = None, 0
        for index, text in enumerate(self._texts):
            end = len(text) - 1  # something has to follow
            while (
                length < len(recent) and (at := self._find(text, recent[-length - 1 :], end)) >= 0
            ):
                end = at + length + 1
                length = _common_end(text, end, recent, length + 1)
                best = Match(index, end, length)
        if best and self._broke:
            index, start = self._broke
            text = self._texts[index]
            stop = min(start + RESUME_WITHIN, len(text) - 1)
            for sought in range(min(length, 3), max(0, length - 4), -1):
                if (at := text.find(recent[-sought:], start, stop)) >= 0:
                    end = at + sought
                    return Match(index, end, _common_end(text, end, recent, sought), resumed=True)
        return best

    def _find(self, text: str, pattern: str, end: int) -> int:
        """The last occurrence before `end`, or -1. Without budget, only near the text's end."""
        budget = self._budget
        if budget is None or len(text) <= NEAR:
            return text.rfind(pattern, 0, end)
        if not budget.allows(self._served):
            return text.rfind(pattern, len(text) - NEAR, end)
        at = text.rfind(pattern, 0, end)
        self._served = budget.step
        budget.left -= (end - at) * len(pattern)
        return at


def _common_end(text: str, end: int, recent: str, known: int) -> int:
    most = min(end, len(recent))
    while known < most and text[end - known - 1] == recent[-known - 1]:
        known += 1
    return known
