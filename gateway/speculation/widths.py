"""The widths of step that a target offers, and the lengths of draft that fit them."""

from collections.abc import Collection, Sequence

from spectre.engine_patches.protocol import MAX_DRAFT_TOKENS, Commit, Step


def is_padded(widths: Collection[int]) -> bool:
    """Whether an engine with these widths pads all sequences of a step to one.

    Only one that offers every width can do without, and (1, 2) are also a GPU's widths.
    """
    return len(widths) < max(widths) or len(widths) <= 2


class Widths:
    """A width is a sequence's rows in a step: its draft tokens, and one more."""

    def __init__(self, offered: Sequence[int], fixed_length: int | None) -> None:
        self.offered = sorted({w for w in offered if 1 <= w <= MAX_DRAFT_TOKENS // 4}) or [1]
        # One that leaves rows of its width empty can be the longest that the tail has time for.
        self.lengths = list(range(1, self.offered[-1])) or [1]
        if fixed_length:
            self.lengths = [min(fixed_length, self.lengths[-1])]
        self.padded = is_padded(self.offered)
        self.max_width = MAX_DRAFT_TOKENS  # that the engine allows at its present batch size
        self._seen_ragged = False
        self._widest_seen = 1

    def observe(self, step: Step, commits: Sequence[Commit]) -> None:
        self._widest_seen = max(self._widest_seen, step.width)
        self.max_width = step.max_width or MAX_DRAFT_TOKENS
        # A step with unequal drafts corrects what was assumed from the widths.
        if self._seen_ragged or self.offered[-1] > len(self.offered):
            return
        if step.rows < step.batch * step.width:
            self._seen_ragged = True
            self.padded = False
        elif not self.padded and any(commit.verified < step.width - 1 for commit in commits):
            self.padded = True

    def of(self, length: float) -> int:
        return next((w for w in self.offered if w >= 1 + length), self.offered[-1])

    def allowed_lengths(self) -> list[int]:
        """Up to two widths past the widest so far: beyond it, the step time is only a hope."""
        wider = [width for width in self.offered if width > self._widest_seen]
        widest = min(wider[1] if len(wider) > 1 else self.offered[-1], self.max_width)
        return [length for length in self.lengths if length < widest] or self.lengths[:1]

    def filling(self, lengths: list[int]) -> list[int]:
        """Those that leave no row of their width empty, if there are any."""
        return [length for length in lengths if length + 1 in self.offered] or lengths

    def next_to(self, length: int, wider: bool) -> list[int]:
        """The allowed lengths that take the next wider, or narrower, step."""
        at = self.offered.index(self.of(length)) + (1 if wider else -1)
        width = self.offered[at] if 0 <= at < len(self.offered) else 0
        return [each for each in self.allowed_lengths() if self.of(each) == width]
