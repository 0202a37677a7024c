# mypy: disable-error-code="untyped-decorator"
"""The threshold pass: top-k, top-p and min-p floors by bisection, with no sort and no scratch."""

import triton
import triton.language as tl

from .kernel_noise import scale
from .kernel_sample import INF

WARPS = 16
BLOCK = tl.constexpr(4096)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps"])
def bisect_floors(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    floors: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """One program for each row.

    The floor is the lowest logit that passes min-p, and has fewer than top_k tokens and at most
    top_p of the mass above it.
    """
    row = tl.program_id(0)
    logits += row.to(tl.int64) * row_stride
    heat = scale(tl.load(temperatures + row))
    top_k = tl.load(top_ks + row)
    top_k = tl.where((top_k >= 1) & (top_k < vocab_size), top_k, vocab_size).to(tl.int32)
    top_p = tl.load(top_ps + row).to(tl.float32)
    min_p = tl.minimum(tl.maximum(tl.load(min_ps + row).to(tl.float32), 0.0), 1.0)

    floor = -INF
    if (heat > 0) & ((top_k < vocab_size) | (top_p < 1) | (min_p > 0)):
        firsts, seconds = _shortlist(logits, vocab_size)
        peak = tl.max(firsts)
        if tl.abs(peak) < INF:
            rate = LOG2_E / tl.maximum(heat, 1e-30)
            total, low = _weigh(logits, vocab_size, peak, rate, heat * tl.log(min_p))
            limit = tl.where(top_p < 1, tl.maximum(top_p, 0.0) * total, INF)

            # What fails on part of the row fails on all of it. So the shortlist's floor is a lower
            # bound, and is the answer unless three kept tokens share one of its columns.
            high = peak
            while low < high:
                pivot = _middle(low, high)
                tally = _add(
                    _add(_nothing(), firsts, pivot, peak, rate), seconds, pivot, peak, rate
                )
                low, high = _narrow(tally, low, high, top_k, limit)

            high, pivot = peak, low
            while low < high:
                tally = _nothing()
                for first in range(0, vocab_size, BLOCK):
                    tally = _add(tally, _load(logits, first, vocab_size), pivot, peak, rate)
                low, high = _narrow(tally, low, high, top_k, limit)
                pivot = _middle(low, high)
            floor = low
    tl.store(floors + row, floor)


@triton.jit
def _load(logits: tl.tensor, first: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    ids = first + tl.arange(0, BLOCK)
    values = tl.load(logits + ids, ids < vocab_size, -INF).to(tl.float32)
    return tl.where(values > -INF, values, -INF)  # NaN too


@triton.jit
def _shortlist(logits: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two largest logits in each column, with the row folded into BLOCK columns."""
    firsts = tl.full([BLOCK], -INF, tl.float32)
    seconds = firsts
    for first in range(0, vocab_size, BLOCK):
        values = _load(logits, first, vocab_size)
        seconds = tl.maximum(seconds, tl.minimum(firsts, values))
        firsts = tl.maximum(firsts, values)
    return firsts, seconds


@triton.jit
def _weigh(
    logits: tl.tensor, vocab_size: tl.tensor, peak: tl.tensor, rate: tl.tensor, least_gap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The row's mass, and the lowest finite logit that min-p keeps."""
    mass = tl.zeros([BLOCK], tl.float32)
    lowest = tl.full([BLOCK], INF, tl.float32)
    for first in range(0, vocab_size, BLOCK):
        values = _load(logits, first, vocab_size)
        mass += tl.exp2((values - peak) * rate)
        kept = (values - peak >= least_gap) & (values > -INF)
        lowest = tl.minimum(lowest, tl.where(kept, values, INF))
    return tl.sum(mass), tl.min(lowest)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A pivot from low up to, but never at, high: every pass then rules a logit out."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((low <= middle) & (middle < high), middle, low)


@triton.jit
def _nothing() -> tl.tuple:
    """A tally, by column: count and mass above a pivot, and the nearest logits below and above."""
    zeros = tl.zeros([BLOCK], tl.float32)
    return zeros.to(tl.int32), zeros, zeros - INF, zeros + INF


@triton.jit
def _add(
    tally: tl.tuple, values: tl.tensor, pivot: tl.tensor, peak: tl.tensor, rate: tl.tensor
) -> tl.tuple:
    count, mass, below, above = tally
    over = values > pivot
    return (
        count + over.to(tl.int32),
        mass + tl.where(over, tl.exp2((values - peak) * rate), 0.0),
        tl.maximum(below, tl.where(over, -INF, values)),
        tl.minimum(above, tl.where(over, values, INF)),
    )


@triton.jit
def _narrow(
    tally: tl.tuple, low: tl.tensor, high: tl.tensor, top_k: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Move one end of the range to the logit next to the pivot."""
    count, mass, below, above = tally
    if (tl.sum(count) < top_k) & (tl.sum(mass) <= limit):
        high = tl.maximum(low, tl.max(below))
    else:
        low = tl.min(above)
    return low, high
