"""Token healing: makes a draft's two boundaries tokenize as in the middle of a text.

A context ends where the target's token does, which may be inside one of the tail's, or inside a
character. That end is held back: the tail has to write it again, or its draft is dropped. The
draft is then tokenized together with the end of the context, and cut off where that ends.
"""

import codecs
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.vocabulary.base import LOST, Vocabulary, VocabularyError

Count = Callable[[str], Awaitable[int]]  # the tail's tokens in a text; 0 where it does not say


_NUMBER = re.compile(r" ?(?<![0-9])[0-9]{1,3}\Z")


@dataclass(frozen=True)
class MergeRules:
    """Which ends of a context a tail would tokenize differently if the text went on."""

    space: bool  # it joins a space to the digit after it
    number: bool  # it joins digits, which the target writes one by one
    blank_line: bool  # it joins two newlines only at the end of a text


async def learn_merge_rules(target: Vocabulary, count: Count) -> MergeRules:
    try:
        digits_singly = len(await target.encode("a 12")) > len(await target.encode("a 1"))
    except DrafterError as error:
        raise VocabularyError(f"the target does not tokenize: {error}") from None
    word, one, two = await count("a"), await count("a 1"), await count("a 12")
    blank_line = await count("a\n\nb") - await count("a\n\n") != 1
    return MergeRules(one - word < 2, digits_singly and 0 < one == two, blank_line)


def characters(data: bytes | bytearray) -> tuple[str, bytes]:
    """The text, and the bytes of a last character that is not yet whole."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, bytes(data[used:])


def hold_back(data: bytes | bytearray, rules: MergeRules, *, as_text: bool) -> tuple[str, bytes]:
    """What the tail is shown, and what it has to write again."""
    text, partial = characters(data)
    end = len(text)
    if partial:
        end -= text.endswith(" ")
    elif rules.number and (number := _NUMBER.search(text, max(0, end - 4))):
        end = number.start() if rules.space else end - len(number[0].lstrip())
    else:
        lone_space = rules.space and text.endswith(" ") and not text[-2:-1].isspace()
        end -= lone_space or (as_text and rules.blank_line and text.endswith("\n\n"))
    return text[:end], text[end:].encode() + partial


def tokens_to_rewrite(held: bytes) -> int:
    """About how many tokens the tail needs to write it again, beyond one that also goes on."""
    return len(held.strip(b" ")) if not held.isascii() else int(bool(held.strip(b" ")))


async def encode_open(vocabulary: Vocabulary, text: str) -> list[int]:
    """Tokenizers split whitespace by what follows it, so this lets a word follow."""
    if text[-2:].isspace():
        word = " x" if text.endswith(" ") else "x"
        ids = await vocabulary.encode(text + word)
        if await vocabulary.look_up(ids[-1:]) == [word.encode()]:
            return ids[:-1]
    return await vocabulary.encode(text)


async def encode_draft(
    target: Vocabulary,
    context: bytes,
    held: bytes,
    pieces: Sequence[bytes],
    confidences: Sequence[float],
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """The target's tokens after `context` for the tail's `pieces`, and a confidence in each."""
    drafted = b"".join(pieces)
    if not drafted.startswith(held):
        return (), ()
    before, partial = characters(context)
    new = characters(partial + drafted[len(held) :])[0].partition(LOST)[0]
    if (size := len(new.encode()) - len(partial)) <= 0:
        return (), ()
    try:
        ids = _last(target, await encode_open(target, before + new), size)
        if not ids and not partial:  # the target has ended a token where it seldom would
            ids = await encode_open(target, new)
    except DrafterError:  # of the target's route, so no fault of the tail's
        return (), ()
    if len(confidences) < len(pieces):
        return tuple(ids), ()
    return tuple(ids), _carry(pieces, confidences, len(held), target.spell(ids))


def carry_runners_up(
    target: Vocabulary,
    ids: Sequence[int],
    held: bytes,
    pieces: Sequence[bytes],
    runners_up: Sequence[tuple[bytes, float]],
) -> tuple[tuple[int, float], ...]:
    """A second choice counts where both models start a token, and the target has one for it.

    Elsewhere the first choice stands in, with no probability.
    """
    others = {}
    starts = accumulate(map(len, pieces), initial=0)
    for start, (piece, probability) in zip(starts, runners_up, strict=False):
        again = held[start:]  # what the tail had to write again
        if piece.startswith(again) and (rest := piece[len(again) :]) in target.ids and rest:
            others[start + len(again)] = target.ids[rest], probability
    starts = accumulate(map(len, target.spell(ids)), initial=len(held))
    carried = [others.get(start, (token, 0.0)) for token, start in zip(ids, starts, strict=False)]
    return tuple(carried) if others else ()


def _last(target: Vocabulary, ids: list[int], size: int) -> list[int]:
    """The tokens of the last `size` bytes, if one of them starts there."""
    for index, piece in reversed(list(enumerate(target.spell(ids)))):
        size -= len(piece)
        if size <= 0:
            return ids[index:] if size == 0 else []
    return []


def _carry(
    pieces: Sequence[bytes], confidences: Sequence[float], held: int, ours: Sequence[bytes]
) -> tuple[float, ...]:
    """Gives each piece's probability to the token that has its first new byte."""
    carried = []
    end = held
    index = 0
    start = 0
    for piece in ours:
        end += len(piece)
        confidence = 1.0
        while index < len(pieces) and start < end:
            start += len(pieces[index])
            confidence *= confidences[index] if start > held else 1
            index += 1
        carried.append(confidence)
    return tuple(carried)
