"""What the target's tokens are to one tail: its special tokens, its template, its reasoning."""

import asyncio
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.vocabulary.base import Vocabulary, VocabularyError
from spectre.gateway.vocabulary.reasoning import KNOWN, Marks
from spectre.gateway.vocabulary.template import TRANSCRIPT, Template, Turn
from spectre.gateway.vocabulary.token_map import TokenMap

SLICE = 4096  # tokens between two turns of the event loop
MESSAGE = 64  # tokens that take as long as one more message does


class Span(NamedTuple):
    """Tokens of the target's prompt. The first and the last may reach into a frame."""

    start: int
    end: int
    before: int = 0  # bytes of the first that belong to the frame
    after: int = 0  # and of the last


@dataclass(frozen=True)
class Layout:
    """The tail's prompt, as its template's text and the target's tokens."""

    parts: Sequence[bytes | Span]
    rewritten: bool = False  # the spans hold no frames of the target's
    undecided: bool = False  # the answer's first token will show whether the target thinks

    async def paced(self) -> AsyncIterator[bytes | Span]:
        """Long spans come in slices, and the event loop gets its turns."""
        work = 0
        for part in self.parts:
            for piece in [part] if isinstance(part, bytes) else _slices(part):
                yield piece
                work += MESSAGE if isinstance(piece, bytes) else piece.end - piece.start
                if work >= SLICE:
                    work = 0
                    await asyncio.sleep(0)


@dataclass(frozen=True)
class Bridge:
    """Converts the target's prompts and special tokens to one tail's text, and back."""

    target: Vocabulary
    template: Template  # the tail's
    alike: bool  # the tail reads the target's frames as they are
    turn_end: bytes  # the target's, written out
    forward: TokenMap[bytes]
    in_messages: TokenMap[bytes]  # as `forward`, but no token ends the turn
    backward: dict[bytes, bytes]  # each special token of the tail's, for the target
    thinking_token: int | None  # what the target's reasoning starts with

    def back(self, pieces: Sequence[bytes]) -> list[bytes]:
        """A draft ends at a special token that the target lacks."""
        mapped = [self.backward.get(piece, piece) for piece in pieces]
        return mapped[: mapped.index(b"")] if b"" in mapped else mapped

    def skips_thinking(self, answer: Sequence[int]) -> bool:
        """For a prompt that left it open: whether the tail is to be told not to think."""
        if not answer:
            return not (self.target.template and self.target.template.marks)
        blank = self.target.spell(answer[:1])[0].isspace()  # some write a newline first
        return answer[0] != self.thinking_token and not blank

    async def lay_out(self, prompt: Sequence[int]) -> Layout:
        ours = self.target.template
        theirs = self.template
        whole = Span(0, len(prompt))
        if ours is None:
            return Layout([whole])
        chunks = []
        ends = array("Q", [0])  # of the text, after each count of tokens
        for first in range(0, len(prompt), SLICE):
            pieces = self.target.spell(prompt[first : first + SLICE])
            chunks.append(b"".join(pieces))
            ends.extend(accumulate(map(len, pieces), initial=ends.pop()))
            await asyncio.sleep(0)
        if not (turns := await ours.read(b"".join(chunks))):
            return Layout([whole])
        answer = turns[-1]
        if answer.mode is None and (answer.start < answer.end or self.thinking_token is None):
            answer = turns[-1] = answer._replace(mode="answering")
        undecided = answer.mode is None and bool(theirs.closed)
        if self.alike:
            return self._as_it_is(ours, answer, ends, undecided)
        thinking = answer.mode == "thinking" or (answer.mode is None and ours.marks is not None)
        parts: list[bytes | Span] = []
        for part in theirs.write(turns, thinking):
            parts.append(part if isinstance(part, bytes) else _span(ends, part.start, part.end))
            if not len(parts) % (SLICE // 8):
                await asyncio.sleep(0)
        return Layout(parts, rewritten=True, undecided=undecided)

    async def text(self, prompt: Sequence[int]) -> tuple[bytes, bool]:
        """The tail's prompt, and `Layout.undecided`."""
        layout = await self.lay_out(prompt)
        chunks = []
        tokens = self.in_messages if layout.rewritten else self.forward
        async for part in layout.paced():
            if isinstance(part, Span):
                text = b"".join(tokens.of(prompt, part.start, part.end))
                part = text[part.before : len(text) - part.after]
            chunks.append(part)
        return b"".join(chunks), layout.undecided

    def _as_it_is(
        self, ours: Template, answer: Turn, ends: Sequence[int], undecided: bool
    ) -> Layout:
        """Only the start of the text and that of the answer may have to change."""
        theirs = self.template
        bos = b"" if theirs.bos == ours.bos else theirs.bos
        if ours.marks == theirs.marks:
            return Layout([bos, Span(0, len(ends) - 1)], undecided=undecided)
        asked, begun = _span(ends, 0, answer.markers), _span(ends, answer.start, answer.end)
        return Layout([bos, asked, theirs.answer_start(answer.mode), begun], undecided=undecided)


async def to_vocabulary(target: Vocabulary, tail: Vocabulary, same_ids: bool = False) -> Bridge:
    names = set(tail.spell(tail.marked))
    theirs = tail.template
    if theirs is None and same_ids and turn_end(target) in names:
        return await _bridge(target, target.template, names, set(), turn_end(target))
    return await _bridge(target, theirs, names, set(tail.spell(tail.special)), turn_end(tail))


async def to_text(target: Vocabulary, theirs: Template | None, knows_turn_end: bool) -> Bridge:
    """For a tail whose vocabulary is unknown."""
    if knows_turn_end:  # it is taken to have the target's other special tokens too
        names = set(target.spell(target.special))
        return await _bridge(target, theirs or target.template, names, names, turn_end(target))
    return await _bridge(target, theirs, set(), set(), theirs.turn_end if theirs else b"")


def turn_end(vocabulary: Vocabulary) -> bytes:
    """The first special token after an answer, or else the end of a text."""
    after = vocabulary.template.plain.after_assistant if vocabulary.template else b""
    found = [name for name in vocabulary.spell(vocabulary.special) if name and name in after]
    if found:
        return min(found, key=after.index)
    return b"" if vocabulary.end is None else vocabulary.pieces[vocabulary.end]


async def _bridge(
    target: Vocabulary,
    theirs: Template | None,
    their_names: set[bytes],
    their_special: set[bytes],
    their_end: bytes,
) -> Bridge:
    ours = target.template
    our_end = turn_end(target)
    template = theirs or TRANSCRIPT
    our_ids = {target.pieces[token]: token for token in target.marked}
    lacking = (token for token in target.special if target.pieces[token] not in their_names)
    entries: dict[tuple[int, ...], bytes] = {(token,): b"" for token in lacking}
    backward = dict.fromkeys(their_special - our_ids.keys(), b"")
    marks = (ours and ours.marks) or next((m for m in KNOWN if m.tag in our_ids), None)
    in_messages = dict(entries)
    if our_end in our_ids:
        in_messages[our_ids[our_end],] = b""
        if their_end:
            entries[our_ids[our_end],] = their_end
            backward[their_end] = our_end
    if marks and marks.tag in our_ids and marks.tag not in their_names:
        markers = await _markers(target, our_ids, marks, template)
        entries, in_messages = entries | markers, in_messages | markers
    if marks and template.marks:
        backward |= {template.marks.open: marks.open, template.marks.close: marks.close}
    return Bridge(
        target,
        template,
        alike=bool(ours and theirs and ours.is_like(theirs)),
        turn_end=our_end,
        forward=TokenMap(target.spell, entries),
        in_messages=TokenMap(target.spell, in_messages),
        backward=backward,
        thinking_token=our_ids.get(marks.tag) if marks else None,
    )


async def _markers(
    target: Vocabulary, our_ids: dict[bytes, int], ours: Marks, theirs: Template
) -> dict[tuple[int, ...], bytes]:
    """The target's reasoning markers as the tail's. One of several tokens shows once whole."""
    texts = {ours.skip: theirs.closed, ours.close_for_call: theirs.closing}
    texts |= {ours.open: theirs.opened, ours.close: theirs.closing}
    if ours.open in theirs.opened:  # the target writes the whitespace around them itself
        texts = {text: text for text in texts}
    whole = {}
    try:
        for text in filter(None, texts):
            run = [our_ids[text]] if text in our_ids else await target.encode(text.decode())
            whole[tuple(run)] = texts[text]
    except DrafterError as error:
        raise VocabularyError(f"the target does not tokenize: {error}") from None
    return {run[:size]: b"" for run in whole for size in range(1, len(run))} | whole


def _span(ends: Sequence[int], start: int, end: int) -> Span:
    if start >= end:
        return Span(0, 0)
    first, last = bisect_right(ends, start) - 1, bisect_left(ends, end)
    return Span(first, last, start - ends[first], ends[last] - end)


def _slices(span: Span) -> list[Span]:
    return [
        Span(
            start,
            min(start + SLICE, span.end),
            span.before if start == span.start else 0,
            span.after if start + SLICE >= span.end else 0,
        )
        for start in range(span.start, span.end, SLICE)
    ]
