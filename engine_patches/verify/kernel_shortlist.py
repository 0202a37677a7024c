# mypy: disable-error-code="untyped-decorator, assignment"
"""The first launch of find_floors: one read of a row gives its largest logits and its mass.

The row is folded into COLUMNS columns, and each keeps its DEPTH largest logits. Tokenizers give
likely tokens neighbouring ids, which the folding spreads over the columns.
"""

import triton
import triton.language as tl

from .kernel_noise import scale
from .kernel_sample import INF

WARPS = 2
PARTS = 8  # programs for each row
COLUMNS = tl.constexpr(2048)
PART_COLUMNS = tl.constexpr(COLUMNS.value // PARTS)
DEPTH = tl.constexpr(4)
FOLDS = tl.constexpr(4)  # loads in flight
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
RULES = ["temperatures", "top_ks", "top_ps", "min_ps"]


@triton.jit(do_not_specialize_on_alignment=RULES)
def shortlist_columns(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    shortlists: tl.tensor,
    summaries: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """One program for each part of each row.

    shortlists is [rows, DEPTH, COLUMNS]. summaries is [rows, PARTS, 3]: a part's peak, its mass
    where that peak weighs 1, and its largest logit that is not in the shortlist.
    """
    slot, parts = tl.program_id(0), COLUMNS // PART_COLUMNS
    row = (slot // parts).to(tl.int64)
    restricted, heat, _, _, _ = load_rule(temperatures, top_ks, top_ps, min_ps, row, vocab_size)
    if not restricted:
        return
    logits += row * row_stride
    columns = slot % parts * PART_COLUMNS + tl.arange(0, PART_COLUMNS)
    rate = halvings_per_logit(heat)

    largest = empty_shortlist(PART_COLUMNS)
    peaks = tl.full([PART_COLUMNS], LOWEST, tl.float32)  # finite, so that differences are not NaN
    masses = tl.zeros([PART_COLUMNS], tl.float32)
    for first in range(0, vocab_size, FOLDS * COLUMNS):
        folds = load_folds(logits, first, columns, vocab_size)
        for fold in tl.static_range(FOLDS):
            largest = insert(largest, folds[fold])
        risen = tl.maximum(peaks, largest[0])
        masses *= tl.exp2((peaks - risen) * rate)
        peaks = risen
        for fold in tl.static_range(FOLDS):
            masses += tl.exp2((folds[fold] - peaks) * rate)

    for place in tl.static_range(DEPTH):
        tl.store(shortlists + (row * DEPTH + place) * COLUMNS + columns, largest[place])
    peak = tl.max(peaks)
    summary = summaries + 3 * slot
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(masses * tl.exp2((peaks - peak) * rate)))
    tl.store(summary + 2, tl.max(largest[DEPTH]))


@triton.jit
def load_rule(
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    row: tl.tensor,
    vocab_size: tl.tensor,
) -> tl.tuple:
    """Whether the row needs a floor, then its temperature, top-k (inf for none), top-p, min-p."""
    heat = scale(tl.load(temperatures + row))
    top_k = tl.load(top_ks + row)
    top_k = tl.where((top_k >= 1) & (top_k < vocab_size), top_k.to(tl.float32), INF)
    top_p = tl.load(top_ps + row).to(tl.float32)
    min_p = tl.minimum(tl.load(min_ps + row).to(tl.float32), 1.0)
    restricted = (heat > 0) & ((top_k < INF) | (top_p < 1) | (min_p > 0))
    return restricted, heat, top_k, top_p, min_p


@triton.jit
def halvings_per_logit(heat: tl.tensor) -> tl.tensor:
    return LOG2_E / tl.maximum(heat, 1e-30)


@triton.jit
def load(logits: tl.tensor, ids: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    values = tl.load(logits + ids, ids < vocab_size, -INF).to(tl.float32)
    return tl.where(values > -INF, values, -INF)  # NaN too


@triton.jit
def load_folds(
    logits: tl.tensor, first: tl.tensor, columns: tl.tensor, vocab_size: tl.tensor
) -> tl.tuple:
    """The columns' logits in FOLDS folds from the id `first`. Scalar offsets save registers."""
    folds = ()
    for fold in tl.static_range(FOLDS):
        start = first + fold * COLUMNS
        folds += (load(logits + start, columns, vocab_size - start),)
    return folds


@triton.jit
def empty_shortlist(WIDTH: tl.constexpr) -> tl.tuple:
    """Each column's DEPTH largest logits in descending order, then the largest of its others."""
    nothing = tl.full([WIDTH], -INF, tl.float32)
    return nothing, nothing, nothing, nothing, nothing


@triton.jit
def insert(largest: tl.tuple, values: tl.tensor) -> tl.tuple:
    merged = ()
    for place in tl.static_range(DEPTH + 1):
        merged += (tl.maximum(largest[place], values),)
        values = tl.minimum(largest[place], values)
    return merged
