"""Maps ids between two models with one fingerprint but other special tokens or templates."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain

from spectre.gateway.vocabulary.base import Vocabulary
from spectre.gateway.vocabulary.bridge import Bridge, to_vocabulary
from spectre.gateway.vocabulary.healing import encode_open
from spectre.gateway.vocabulary.token_map import TokenMap

LOOKED_UP = 64  # tokens at a time, so that a call that is cancelled loses little

Ids = tuple[int, ...]


@lru_cache(32)
def difference(target: Vocabulary, tail: Vocabulary) -> str | None:
    """Why the tail should not get the target's ids as they are, if there is a reason."""
    for token in _changed(target, tail)[:1]:
        ours, theirs = (_name(*each.spell([token])) for each in (target, tail))
        return f"id {token} is {ours} in the target and {theirs} in the drafter"
    if target.template and tail.template:
        if not target.template.is_like(tail.template):
            return "it has another chat template"
        if tail.template.marks not in (None, target.template.marks):
            return "its chat template has a thinking mode that the target's lacks"
    return None


class _Frames:
    """The tail's ids for its template's few texts."""

    def __init__(self, tail: Vocabulary) -> None:
        self._tail = tail
        self._known: dict[bytes, Ids] = {tail.pieces[token]: (token,) for token in tail.marked}
        self._known[b""] = ()

    async def encode(self, text: bytes) -> Ids:
        if text not in self._known:
            self._known[text] = tuple(await encode_open(self._tail, text.decode(errors="replace")))
        return self._known[text]

    async def encode_all(
        self, texts: Mapping[Ids, bytes], changed: Mapping[Ids, bytes]
    ) -> TokenMap[Ids]:
        entries = {run: await self.encode(text) for run, text in {**changed, **texts}.items()}
        moved = {run: ids for run, ids in entries.items() if run != ids}
        return TokenMap(lambda part: list(zip(part)), moved)


@dataclass(frozen=True)
class IdMap:
    bridge: Bridge
    forward: TokenMap[Ids]
    in_messages: TokenMap[Ids]
    backward: dict[int, int | None]  # for the tail's ids that differ. None: the target lacks it
    closed: Ids  # starts an answer that has no reasoning
    start: Ids
    frames: _Frames

    async def prompt(self, prompt: Sequence[int]) -> tuple[Sequence[int], bool]:
        """The tail's prompt, and `Layout.undecided`. The messages keep their ids."""
        layout = await self.bridge.lay_out(prompt)
        ids = array("I")
        frame = b""
        tokens = self.in_messages if layout.rewritten else self.forward
        async for part in layout.paced():
            if isinstance(part, bytes):
                frame += part
                continue
            if part.before:  # the message's first token has the space
                frame = frame.removesuffix(b" ")
            ids.extend(await self.frames.encode(frame))
            ids.extend(chain.from_iterable(tokens.of(prompt, part.start, part.end)))
            frame = b""
        ids.extend(await self.frames.encode(frame))
        if tuple(ids[: len(self.start)]) != self.start:
            ids[:0] = array("I", self.start)
        return ids, layout.undecided


async def learn_id_map(target: Vocabulary, tail: Vocabulary) -> IdMap:
    marked = sorted(token for token in target.marked if token < len(tail.pieces))
    for first in range(0, len(marked), LOOKED_UP):
        await tail.look_up(marked[first : first + LOOKED_UP])
    tail = replace(tail, added=tail.added.union(marked))
    bridge = await to_vocabulary(target, tail, same_ids=True)
    frames = _Frames(tail)
    changed: dict[Ids, bytes] = {(token,): target.pieces[token] for token in _changed(target, tail)}
    our_ids = {target.pieces[token]: token for token in target.marked}
    backward = {}
    for token in tail.marked:
        name = bridge.backward.get(tail.pieces[token], tail.pieces[token])
        if not name or target.spell([token]) != [name]:
            backward[token] = our_ids.get(name) if name else None
    return IdMap(
        bridge,
        await frames.encode_all(bridge.forward.entries, changed),
        await frames.encode_all(bridge.in_messages.entries, changed),
        backward,
        await frames.encode(bridge.template.closed),
        tail.start,
        frames,
    )


def _changed(target: Vocabulary, tail: Vocabulary) -> list[int]:
    """The target's tokens that the tail lacks, or spells otherwise."""
    tokens = sorted(target.marked | tail.marked)
    # A piece that has not been fetched is empty. Those of the tail's own template have been.
    used = target.template.tags if target.template and tail.template else frozenset()
    return [
        token
        for token, ours, theirs in zip(
            tokens, target.spell(tokens), tail.spell(tokens), strict=True
        )
        if ours
        and ours.strip() != theirs.strip()
        and (theirs or token >= len(tail.pieces) or ours in used)
    ]


def _name(piece: bytes) -> str:
    return repr(piece.decode(errors="replace")[:48]) if piece else "missing"
