"""A prompt's structure, read from its ids alone: messages, their frames, and places to cut.

A frame is a run of special tokens and role lines. It closes one message and opens the next, and
the text up to the following frame is that message's body.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .lexicon import LINE, NEWLINE, PARTIAL, SPACED, SPECIAL, STOP, Lexicon

Mask = NDArray[np.bool_]
Positions = NDArray[np.int64]

ROLE_TOKENS = 5  # the longest role line
BRIDGE = 6  # the most frames kept, with no text, at each end of a run of dropped messages


class Prompt:
    def __init__(self, tokens: Sequence[int], lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.ids: Positions = np.asarray(tokens, np.int64)
        self.flags = lexicon.flags.take(self.ids, mode="clip")
        # By message: where its frame starts, where its body starts, and where that ends.
        self.opens, self.bodies = self._frames()
        self.ends: Positions = np.append(self.opens[1:], len(self))
        # By token of a frame: its message and its position.
        sizes = self.bodies - self.opens
        self._owners = np.repeat(np.arange(len(sizes)), sizes)
        offsets = self.opens - (np.cumsum(sizes) - sizes)
        self.framing: Positions = np.arange(len(self._owners)) + offsets[self._owners]
        # By message: a sum that is equal for equal frames.
        self._kinds = np.bincount(self._owners, self.ids[self.framing], len(sizes))

    def __len__(self) -> int:
        return len(self.ids)

    def _frames(self) -> tuple[Positions, Positions]:
        starts = np.flatnonzero((self.flags & SPECIAL).view(np.bool_))
        ends = starts + 1
        for distance in range(ROLE_TOKENS, 0, -1):  # the nearest end of a role line wins
            at = np.minimum(starts + distance, len(self) - 1)
            flags = self.flags[at]
            ends = np.where(flags & NEWLINE, at + 1, np.where(flags & SPECIAL, at, ends))
        # An empty frame at 0 opens the first message of a prompt that has no template.
        starts, ends = np.append(0, starts), np.append(0, np.maximum(ends, starts + 1))
        apart = starts[1:] > ends[:-1]
        return starts[np.append(True, apart)], ends[np.append(apart, True)]

    def message_at(self, position: int) -> int:
        return int(np.searchsorted(self.opens, position, "right")) - 1

    def last_body(self) -> tuple[int, int]:
        """The span of the last message that says anything."""
        filled = np.flatnonzero(self.ends > self.bodies)
        last = filled[-1] if len(filled) else -1
        return int(self.bodies[last]), int(self.ends[last])

    def sentences(self, start: int, end: int) -> Mask:
        """For each position from `start` (above 0) to `end`, whether a sentence starts there."""
        before, here = self.flags[start - 1 : end - 1], self.flags[start:end]
        starts: Mask = (before & LINE != 0) | (before & STOP != 0) & (here & SPACED != 0)
        return starts

    def words_after(self, positions: Positions) -> Positions:
        """For each, the start of a word close behind it, or else of a character."""
        near = np.minimum(positions[:, None] + np.arange(8), len(self) - 1)
        flags = self.flags[near]
        best = ((flags & SPACED != 0) * 2 + (flags & PARTIAL == 0)).argmax(axis=1)
        starts: Positions = near[np.arange(len(near)), best]
        return starts

    def cut(self, position: int, reach: int) -> int:
        """The best place to cut from `position` to `position + reach`, which may lie before it.

        That is the nearest start of a message, or else of a sentence, a word or a character.
        """
        low, high = sorted((position, position + reach))
        low, high = max(low, 1), min(high + 1, len(self))
        if low >= high:
            return min(max(position, 0), len(self))
        flags = self.flags[low:high]
        messages = self.opens[np.searchsorted(self.opens, low) : np.searchsorted(self.opens, high)]
        others = (self.sentences(low, high), flags & SPACED, ~flags & PARTIAL)
        for places in (messages, *(np.flatnonzero(found) + low for found in others)):
            if len(places):
                return int(places[0 if reach > 0 else -1])
        return position

    def edges(self, head: int, edge: int) -> Mask:
        """About `head` tokens from the start, and `edge` from each end of the last message."""
        keep = np.zeros(len(self), np.bool_)
        start, end = self.last_body()
        keep[: self.cut(head, -head // 2)] = True
        keep[start : self.cut(start + edge, -edge * 3 // 4)] = True
        tail = self.cut(end - edge, edge // 2)
        keep[min(tail, start if end - start <= edge else tail, len(self) - 1) :] = True
        return keep

    def framed(self, keep: Mask) -> Mask:
        """Adds the frames that make what is kept a well-formed conversation."""
        kept = np.logical_or.reduceat(keep, self.opens)
        messages = np.flatnonzero(kept)
        gaps = np.flatnonzero(np.diff(messages) > 1)
        left, resumed = messages[gaps, None], messages[gaps + 1, None]
        # Across a gap we skip from a frame that is due to a later one like it, so that roles keep
        # their order and every opening token keeps its closing one.
        due = np.minimum(left + 1 + np.arange(BRIDGE), resumed)
        behind = np.maximum(resumed - np.arange(BRIDGE), 0)
        alike = self._kinds[due][:, :, None] == self._kinds[behind][:, None, :]
        before, after = np.divmod(alike.reshape(-1, BRIDGE**2).argmax(axis=1), BRIDGE)
        kept[due[np.arange(BRIDGE) < before[:, None]]] = True
        kept[behind[np.arange(BRIDGE) <= after[:, None]]] = True
        keep = keep.copy()
        keep[self.framing[kept[self._owners]]] = True
        return keep
