# mypy: disable-error-code="untyped-decorator"
"""The second launch: join each row's splits into its draw, then walk the draft."""

import triton
import triton.language as tl

from .kernel_sample import INF, NO_TOKEN, span

WARPS = 4
STEPS = tl.constexpr(16)
SPLITS = tl.constexpr(32)


@triton.jit(
    do_not_specialize=["row_count", "width", "splits"],
    do_not_specialize_on_alignment=["tokens", "starts", "lengths"],
)
def walk_drafts(
    split_scores: tl.tensor,
    split_tokens: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    committed: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
) -> None:
    """One program for each sequence. It loops, so that one binary serves every shape."""
    sequence = tl.program_id(0)
    start, length = span(starts, lengths, sequence, row_count, width)
    count = length
    for first in range(0, width, STEPS):
        steps = first + tl.arange(0, STEPS)
        rows = sequence * width + steps
        draws = _draws(split_scores, split_tokens, rows, steps < length, splits)
        drafted = tl.load(tokens + start + steps + 1, steps + 1 < length, -1)
        count = tl.minimum(count, tl.min(tl.where(draws == drafted, length, steps + 1)))
        tl.store(committed + rows, tl.where(steps < count, draws, 0), steps < width)
    tl.store(counts + sequence, count)


@triton.jit
def _draws(
    split_scores: tl.tensor,
    split_tokens: tl.tensor,
    rows: tl.tensor,
    in_use: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    best = tl.full([STEPS], -INF, tl.float64)
    draws = tl.zeros([STEPS], tl.int32)
    for first in range(0, splits, SPLITS):
        columns = first + tl.arange(0, SPLITS)[None, :]
        slots = rows[:, None] * splits + columns
        mask = in_use[:, None] & (columns < splits)
        scores = tl.load(split_scores + slots, mask, -INF)
        ids = tl.load(split_tokens + slots, mask, 0)
        top = tl.max(scores, 1)
        draws = tl.where(
            top > best, tl.min(tl.where(scores == top[:, None], ids, NO_TOKEN), 1), draws
        )
        best = tl.maximum(best, top)
    return draws
