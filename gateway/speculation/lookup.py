"""Prompt lookup: drafts of what followed the last time that a sequence's newest tokens occurred.

Tokens are held as the characters of a string, so a search is `str.rfind`: no index to build or to
store, and about a nanosecond for each token passed.
"""

import codecs
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import compress, count
from operator import ne
from sys import byteorder, maxunicode
from typing import NamedTuple, Self

from spectre.gateway.speculation.search_budget import SearchBudget

MAX_SOUGHT = 24  # tokens; a longer match is no surer
LONG_MATCH = 8  # where one of these breaks, the answer may be editing a text that it copies
RESUME_WITHIN = 64  # tokens after that place
NEAR = 2048  # tokens at the end of each text, which are searched whatever the budget
OUTPUT, PREDICTION, PROMPT, HISTORY = range(4)  # in the order of preference
_MAX_ID = (1 << 32) - 1
_decode = codecs.utf_32_le_decode if byteorder == "little" else codecs.utf_32_be_decode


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
        return _decode(array("I", tokens), "surrogatepass", True)[0]
    except (OverflowError, UnicodeDecodeError):  # ids of images, or a vast vocabulary
        return "".join(map(_character, tokens))


def _character(token: int) -> str:
    return chr(token if token <= maxunicode else maxunicode)


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the two sequences' equal start."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


class Match(NamedTuple):
    """`length` tokens before `at` in that text are the context's last."""

    text: int
    at: int
    length: int
    resumed: bool = False  # just after the place where a long match broke


class Run(NamedTuple):
    """How one match fared against some tokens."""

    start: int  # among those tokens
    match: Match
    agreed: int  # tokens that it had right
    other: int | None  # its own token where it then differed


class Lookup:
    """A `draft` argument is all the tokens between the answer and the position in question."""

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
        self._broke: tuple[int, int] | None = None  # the text and place of the last long match
        self._copying_until = 0
        self.length = len(output)  # of the answer, as far as it has been committed here
        self.copying = False  # a long match held within the last RESUME_WITHIN tokens
        self.match = self.search()

    def predict(self, tokens: Sequence[int]) -> None:
        """Adds the text that the client expects the answer to be."""
        self._texts[PREDICTION] = as_text(tokens)
        self._broke = PREDICTION, 0
        self._copying_until = len(tokens) + RESUME_WITHIN
        self.copying = True
        if self.length < len(tokens) and self._texts[PREDICTION].startswith(self._texts[OUTPUT]):
            self.match = Match(PREDICTION, self.length, self.length + LONG_MATCH)
        else:
            self.match = self.search()

    def commit(
        self, tokens: Sequence[int], search: bool = True, every_token: bool = False
    ) -> list[Run]:
        """Adds to the answer. Without `search`, it only follows the match that it has."""
        runs, self.match = self.follow(self.match, tokens, 0, every_token)
        self._texts[OUTPUT] += as_text(tokens)
        self.length += len(tokens)
        for _, match, agreed, other in runs:
            if match.length + agreed >= LONG_MATCH:
                self._copying_until = max(self._copying_until, self.length + RESUME_WITHIN)
                if other is not None:
                    self._broke = match.text, match.at + agreed
        self.copying = self.length < self._copying_until
        if not self.match and (search or self.copying):
            self.match = self.search()
        return runs

    def follow(
        self, match: Match | None, draft: Sequence[int], start: int, every_token: bool
    ) -> tuple[list[Run], Match | None]:
        """The runs along `draft[start:]`, and the match at its end, if one holds to there.

        `match` is that at `start`. With `every_token`, it searches wherever it has no match.
        """
        runs, at = list[Run](), start
        while at < len(draft) and (match or every_token):
            expected = self.continuation(match, draft[:at], len(draft) - at) if match else ()
            if not (match and expected):
                match = None
                at += 1
            else:
                agreed = common_length(expected, draft[at:])
                other = expected[agreed] if agreed < len(expected) else None
                runs.append(Run(at, match, agreed, other))
                match = self.advanced(match, agreed) if other is None else None
                at += agreed + (other is not None)
            if not match and every_token and at < len(draft):
                match = self.search(draft[:at])
        return runs, match

    def continuation(self, match: Match, draft: Sequence[int], most: int) -> tuple[int, ...]:
        text = self._texts[match.text][match.at : match.at + most]
        if len(text) < most and match.text == OUTPUT:  # the answer repeats its own end
            text = ((self._texts[OUTPUT] + as_text(draft))[match.at :] * most)[:most]
        return tuple(map(ord, text))

    def advanced(self, match: Match, tokens: int) -> Match | None:
        """None at the end of its text."""
        text, at, length, resumed = match
        if text != OUTPUT and at + tokens >= len(self._texts[text]):
            return None
        return Match(text, at + tokens, length + tokens, resumed)

    def search(self, draft: Sequence[int] = ()) -> Match | None:
        """The longest match of the context's last tokens."""
        recent = self._texts[OUTPUT][-MAX_SOUGHT:] + (as_text(draft) if draft else "")
        recent = (self._texts[PROMPT][-MAX_SOUGHT:] + recent)[-MAX_SOUGHT:]
        best, length = None, 0
        for index, text in enumerate(self._texts):
            end = len(text) - 1  # something has to follow
            while text and length < len(recent):
                at = self._find(text, recent[-length - 1 :], end)
                if at < 0:
                    break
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
