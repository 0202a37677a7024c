"""What the target's tokens are to one tail: its special tokens, its template, its habits."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from ..drafters.base import DrafterError
from .base import Render, Vocabulary, VocabularyError
from .chat import Markers, learn_markers, transcript, without_system
from .healing import Count, Habits, learn_habits

SLICE = 4096  # tokens spelled between two turns of the event loop


@dataclass(frozen=True)
class Bridge:
    target: Vocabulary
    habits: Habits
    turn_end: bytes  # the target's, written out
    forward: dict[int, bytes]  # each special token of the target's, for the tail
    backward: dict[bytes, bytes]  # each of the tail's, for the target
    markers: Markers | None  # the target's, where a conversation has to be written anew
    render: Render | None  # the tail's template

    def spell(self, ids: Sequence[int]) -> list[bytes]:
        return list(map(self.forward.get, ids, self.target.spell(ids)))

    def back(self, pieces: Sequence[bytes]) -> list[bytes]:
        """A draft ends at a special token that the target lacks."""
        mapped = [self.backward.get(piece, piece) for piece in pieces]
        return mapped[: mapped.index(b"")] if b"" in mapped else mapped

    async def prompt(self, ids: Sequence[int]) -> bytes:
        written, mapped, special = bytearray(), bytearray(), set[int]()
        for first in range(0, len(ids), SLICE):
            part = ids[first : first + SLICE]
            pieces = self.target.spell(part)
            written += b"".join(pieces)
            mapped += b"".join(map(self.forward.get, part, pieces))
            special |= self.target.special.intersection(part)
            await asyncio.sleep(0)
        parsed = self.markers and self.markers.parse(written.decode(errors="replace"))
        if not parsed:
            return bytes(mapped)
        messages, answer = parsed
        for piece in self.target.spell(special):
            name = piece.decode(errors="replace")
            answer = answer.replace(name, "")
            for message in messages:
                message["content"] = message["content"].replace(name, "")
        text = self.render and (
            await self.render(messages) or await self.render(without_system(messages))
        )
        return ((text or transcript(messages)) + answer).encode()


async def to_vocabulary(target: Vocabulary, tail: Vocabulary) -> Bridge:
    async def count(text: str) -> int:
        return len(await tail.encode(text))

    theirs = await learn_markers(tail.render, tail)
    ours, habits = await _learn(target, count)
    names = set(tail.spell(tail.special))
    return _bridge(target, habits, ours, theirs, tail.render, names, _turn_end(tail, theirs))


async def to_text(target: Vocabulary, render: Render, count: Count) -> Bridge:
    """For a tail that shows no more of its vocabulary than how many tokens a text has."""
    theirs = await learn_markers(render)
    ours, habits = await _learn(target, count)
    end = _turn_end(target, ours)
    if end and 0 < await count(f"a{end.decode(errors='replace')}") <= await count("a") + 1:
        # It knows the target's end of turn. Unless it shows another template, it has that too.
        names = set(target.spell(target.special))
        return _bridge(target, habits, ours, theirs or ours, render, names, end)
    # The marker after an answer starts with the end of the turn.
    end = theirs.after_assistant.strip().partition("\n")[0].encode() if theirs else b""
    return _bridge(target, habits, ours, theirs, render, set(), b"".join(end.partition(b">")[:2]))


async def _learn(target: Vocabulary, count: Count) -> tuple[Markers | None, Habits]:
    try:
        markers = await learn_markers(target.render, target)
        singly = len(await target.encode("a 12")) > len(await target.encode("a 1"))
    except DrafterError as error:
        raise VocabularyError(f"the target does not tokenize: {error}") from None
    return markers, await learn_habits(count, singly)


def _bridge(
    target: Vocabulary,
    habits: Habits,
    ours: Markers | None,
    theirs: Markers | None,
    render: Render,
    names: set[bytes],
    their_end: bytes,
) -> Bridge:
    our_end = _turn_end(target, ours)
    our_names = {target.pieces[token]: token for token in target.special}
    forward = {token: name if name in names else b"" for name, token in our_names.items()}
    backward = {name: name if name in our_names else b"" for name in names}
    if our_end in our_names and their_end:
        forward[our_names[our_end]], backward[their_end] = their_end, our_end
    markers = None if ours == theirs else ours
    return Bridge(target, habits, our_end, forward, backward, markers, render if theirs else None)


def _turn_end(vocabulary: Vocabulary, markers: Markers | None) -> bytes:
    """The first special token after an answer, or else the end of a text."""
    after = markers.after_assistant.encode() if markers else b""
    found = [name for name in vocabulary.spell(vocabulary.special) if name and name in after]
    if found:
        return min(found, key=after.index)
    return b"" if vocabulary.end is None else vocabulary.pieces[vocabulary.end]
