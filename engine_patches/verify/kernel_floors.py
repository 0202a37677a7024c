# mypy: disable-error-code="untyped-decorator"
"""The second launch of find_floors: bisection on a row's shortlist, with no sort.

A floor is the lowest logit that has fewer than top_k tokens and at most top_p of the mass above
it. Part of a row has less above any logit, so the floor of a shortlist is a lower bound. It is the
row's floor if no logit that was left out is higher.
"""

import triton
import triton.language as tl

from . import kernel_shortlist
from .kernel_sample import INF
from .kernel_shortlist import (
    COLUMNS,
    DEPTH,
    FOLDS,
    LOWEST,
    RULES,
    empty_shortlist,
    halvings_per_logit,
    insert,
    load,
    load_folds,
    load_rule,
)

WARPS = 16
REGISTERS = 128  # all that 16 warps can have: left to itself, ptxas may spill to use fewer
PARTS = tl.constexpr(kernel_shortlist.PARTS)
# The sample that places a pivot: this many logits, in runs of one 32-byte memory sector.
SAMPLES = tl.constexpr(4096)
SAMPLE_RUN = tl.constexpr(8)
# A read settles a floor that is up to about 900 tokens under its pivot, and none above. So the
# pivot goes this many samples above the estimate.
LEAD = tl.constexpr(8)
# Later reads halve the range, which bounds their number where the sample misleads.
ESTIMATED_READS = tl.constexpr(4)


@triton.jit(do_not_specialize_on_alignment=RULES)
def bisect_floors(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    shortlists: tl.tensor,
    summaries: tl.tensor,
    floors: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    restricted, heat, top_k, top_p, min_p = load_rule(
        temperatures, top_ks, top_ps, min_ps, row, vocab_size
    )
    floor = -INF
    if restricted:
        shortlist = tl.load(shortlists + row * DEPTH * COLUMNS + tl.arange(0, DEPTH * COLUMNS))
        peak = tl.max(shortlist)
        if tl.abs(peak) < INF:
            rate = halvings_per_logit(heat)
            parts = summaries + 3 * (row * PARTS + tl.arange(0, PARTS))
            total = tl.sum(tl.load(parts + 1) * tl.exp2((tl.load(parts) - peak) * rate))
            limit = tl.where(top_p < 1, tl.maximum(top_p, 0.0) * total, INF)
            floor = _min_p_floor(peak, heat, min_p)
            if (top_k < INF) | (top_p < 1):
                floor = _bisect(shortlist, floor, top_k, limit, peak, rate)
                left_out = tl.max(tl.load(parts + 2))
                if floor < left_out:
                    logits += row * row_stride
                    floor = _search_row(
                        logits, vocab_size, floor, left_out, top_k, limit, total, peak, rate
                    )
    tl.store(floors + row, floor)


@triton.jit
def _min_p_floor(peak: tl.tensor, heat: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """Finite, and rounded upwards: at a tiny temperature the next float down is far less likely."""
    gap = tl.where(min_p > 0, tl.minimum(heat * tl.log(min_p), 0.0), -INF)
    exact = peak.to(tl.float64) + gap.to(tl.float64)
    rounded = tl.maximum(exact.to(tl.float32), LOWEST)
    next_up = rounded.to(tl.int32, bitcast=True) + tl.where(rounded < 0, -1, 1)
    return tl.where(rounded.to(tl.float64) < exact, next_up.to(tl.float32, bitcast=True), rounded)


@triton.jit
def _bisect(
    values: tl.tensor,
    low: tl.tensor,
    top_k: tl.tensor,
    limit: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
) -> tl.tensor:
    """The floor of values that are in registers, or low if that is higher."""
    weights = tl.exp2((values - peak) * rate)
    high = tl.max(values)
    while low < high:
        over = values >= _middle(low, high)
        if (tl.sum(over.to(tl.float32)) < top_k) & (tl.sum(tl.where(over, weights, 0.0)) <= limit):
            high = tl.max(tl.where(over, -INF, values))
        else:
            low = tl.min(tl.where(over, values, INF))
    return low


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A pivot above low and at most high, so that either outcome narrows the range."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle <= high), middle, high)


@triton.jit
def _search_row(
    logits: tl.tensor,
    vocab_size: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    top_k: tl.tensor,
    limit: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
) -> tl.tensor:
    """The floor, between low and high, of a row that keeps more tokens than its shortlist has.

    The sample chooses the pivots, so it changes the number of reads and not the floor.
    """
    # The exact count and mass of the logits from the last pivot up.
    pivot = tl.full([], -INF, tl.float32)
    count = tl.full([], 0, tl.float32) + vocab_size
    mass = total
    reads = 0
    while low < high:
        if reads < ESTIMATED_READS:
            room = top_k - count, limit - mass
            pivot = tl.minimum(_estimate(logits, vocab_size, pivot, low, room, peak, rate), high)
        else:
            pivot = _middle(low, high)
        count, mass, lowest, shortlist, left_out = _read(logits, vocab_size, pivot, peak, rate)
        if (count < top_k) & (mass <= limit):
            low = _bisect(shortlist, low, top_k - count, limit - mass, peak, rate)
            high = left_out
        else:
            low = tl.minimum(lowest, high)
        reads += 1
    return low


@triton.jit
def _estimate(
    logits: tl.tensor,
    vocab_size: tl.tensor,
    pivot: tl.tensor,
    low: tl.tensor,
    room: tl.tuple,
    peak: tl.tensor,
    rate: tl.tensor,
) -> tl.tensor:
    """The next pivot: above low, and LEAD samples above the floor that a sample suggests.

    room is the count and the mass that may still be kept under the last pivot. It can be negative.
    """
    stride = tl.cdiv(vocab_size, SAMPLES)
    places = tl.arange(0, SAMPLES)
    ids = places // SAMPLE_RUN * SAMPLE_RUN * stride + places % SAMPLE_RUN
    sample = load(logits, ids, vocab_size)
    over = (sample >= pivot) & (ids < vocab_size)
    top_k = tl.sum(over.to(tl.float32)) + room[0] / stride
    limit = tl.sum(tl.where(over, tl.exp2((sample - peak) * rate), 0.0)) + room[1] / stride
    value = _bisect(sample, low, top_k, limit, peak, rate)
    passed = 0
    while (passed < LEAD) & (value < INF):
        value = tl.min(tl.where(sample > value, sample, INF))
        passed += tl.sum((sample == value).to(tl.int32))  # logits from bfloat16 have many ties
    return value


@triton.jit
def _read(
    logits: tl.tensor, vocab_size: tl.tensor, pivot: tl.tensor, peak: tl.tensor, rate: tl.tensor
) -> tl.tuple:
    """Of the logits from the pivot up: their count, their mass and the lowest.

    Of the others: a shortlist, and the largest that it leaves out.
    """
    counts = tl.zeros([COLUMNS], tl.float32)
    masses = tl.zeros([COLUMNS], tl.float32)
    lowest = tl.full([COLUMNS], INF, tl.float32)
    largest = empty_shortlist(COLUMNS)
    for first in range(0, vocab_size, FOLDS * COLUMNS):
        folds = load_folds(logits, first, tl.arange(0, COLUMNS), vocab_size)
        for fold in tl.static_range(FOLDS):
            values = folds[fold]
            over = values >= pivot
            counts += over.to(tl.float32)
            masses += tl.where(over, tl.exp2((values - peak) * rate), 0.0)
            lowest = tl.minimum(lowest, tl.where(over, values, INF))
            largest = insert(largest, tl.where(over, -INF, values))
    shortlist = tl.join(tl.join(largest[0], largest[1]), tl.join(largest[2], largest[3]))
    return tl.sum(counts), tl.sum(masses), tl.min(lowest), shortlist, tl.max(largest[DEPTH])
