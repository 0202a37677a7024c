# mypy: disable-error-code="untyped-decorator"
"""The first launch: the best token of each split of each row. It knows nothing of drafts."""

import triton
import triton.language as tl

from .kernel_noise import GROUP, ceiling, gumbel, leaders, row_key, scale

INF = tl.constexpr(float("inf"))
NO_TOKEN = tl.constexpr(2**31 - 1)
WARPS = 4
THREADS = tl.constexpr(32 * WARPS)
# Groups scored in one round. On average at most GROUP of a split's groups are in the running.
ROUND = tl.constexpr(32)


# Each specialisation is a compilation in mid-service, so only the logits' alignment counts.
@triton.jit(
    do_not_specialize=["row_count", "runs_per_row", "vocab_size", "width"],
    do_not_specialize_on_alignment=[
        "floors",
        "starts",
        "lengths",
        "temperatures",
        "seeds",
        "positions",
    ],
)
def sample_splits(
    logits: tl.tensor,
    floors: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    split_scores: tl.tensor,
    split_tokens: tl.tensor,
    row_count: tl.tensor,
    runs_per_row: tl.tensor,
    vocab_size: tl.tensor,
    width: tl.tensor,
    SPLIT: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """One program for each slot of the results, which are [sequences, width, splits].

    RUN is the number of logits that a thread can load at once. Rows start at multiples of it.
    """
    slot, splits = tl.program_id(0), tl.cdiv(vocab_size, SPLIT)
    sequence, step, split = slot // splits // width, slot // splits % width, slot % splits
    start, length = span(starts, lengths, sequence, row_count, width)
    if step >= length:
        return
    row = start + step
    logits += row * runs_per_row * RUN
    floor = -INF if floors is None else tl.load(floors + row)
    heat = scale(tl.load(temperatures + sequence))
    key0, key1 = row_key(tl.load(seeds + sequence), tl.load(positions + sequence) + step)

    # The one pass over memory: an upper bound of the scores in each group.
    groups = split * (SPLIT // GROUP) + tl.arange(0, SPLIT // GROUP)
    whole = groups < vocab_size // GROUP
    peaks = _peaks(logits, groups, whole, RUN)
    bounds = peaks
    if heat > 0:
        uniform, _ = leaders(key0, key1, groups)
        bounds += heat * ceiling(uniform)
    bounds = tl.where(peaks >= floor, bounds, -INF)
    # A partial last group was not read, so that no load is masked by element. It is always scored.
    bounds = tl.where(whole, bounds, tl.where(groups * GROUP < vocab_size, INF, -INF))

    best = tl.full([], -INF, tl.float64)
    token = tl.zeros([], tl.int32)
    highest = tl.max(bounds)
    while (highest > -INF) & (highest >= best.to(tl.float32)):
        chosen, bounds = _take_highest(bounds, groups)
        ids = chosen[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(logits + ids, ids < vocab_size, -INF).to(tl.float32)
        # In float64 the noise still counts beside a large logit at a small temperature.
        scores = tl.where(values >= floor, values, -INF).to(tl.float64)
        if heat > 0:
            scores += heat.to(tl.float64) * gumbel(key0, key1, chosen[:, None]).to(tl.float64)
        top = tl.maximum(best, tl.max(tl.max(scores, 1)))
        first = tl.min(tl.min(tl.where(scores == top, ids, NO_TOKEN), 1))
        token = tl.minimum(first, tl.where(best == top, token, NO_TOKEN))
        best = top
        highest = tl.max(bounds)

    tl.store(split_scores + slot, best)
    tl.store(split_tokens + slot, token)


@triton.jit
def span(
    starts: tl.tensor,
    lengths: tl.tensor,
    sequence: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first row, in int64 for the offsets, and its length: 0 if it does not fit.

    The host cannot check these values, and a read out of bounds would end the CUDA context.
    """
    start, length = tl.load(starts + sequence).to(tl.int64), tl.load(lengths + sequence)
    fits = (start >= 0) & (length >= 0) & (length <= width) & (length <= row_count - start)
    return start, tl.where(fits, length, 0).to(tl.int32)


@triton.jit
def _peaks(logits: tl.tensor, groups: tl.tensor, mask: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Each group's largest logit, ignoring NaN.

    One load for each run keeps a group in one thread. A single load would spread it over several,
    which would then exchange their maxima and each repeat the group's hash.
    """
    pointers = logits + (groups[:, None] * GROUP + tl.arange(0, RUN)[None, :])
    peaks = tl.load(pointers, mask[:, None]).to(tl.float32)
    for run in tl.static_range(1, GROUP // RUN):
        peaks = tl.maximum(peaks, tl.load(pointers + run * RUN, mask[:, None]).to(tl.float32))
    return tl.max(peaks, 1)


@triton.jit
def _take_highest(bounds: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The group with the highest bound in each of ROUND shares, and the bounds without them."""
    # A share is the groups of a few neighbouring threads.
    shape: tl.constexpr = [bounds.shape[0] // THREADS, ROUND, THREADS // ROUND]
    shares, members = tl.reshape(bounds, shape), tl.reshape(groups, shape)
    highest = tl.max(tl.max(shares, 0), 1)[None, :, None]
    chosen = tl.min(tl.min(tl.where(shares == highest, members, NO_TOKEN), 0), 1)
    shares = tl.where(members == chosen[None, :, None], -INF, shares)
    return chosen, tl.reshape(shares, bounds.shape)
