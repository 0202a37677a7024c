"""Top-k, top-p and min-p floors in torch, with no full sort."""

import math

import torch
from torch import Tensor

from .host import without_nan
from .noise import scale

# Top-p weighs tokens in buckets, 32 for each halving of the probability. Tokens more than DEPTH
# halvings below the peak count as that low: they weigh nothing, and denormal numbers are slow.
BUCKETS_PER_HALVING = 32
DEPTH = 64


def find_floors(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor
) -> Tensor:
    """Row by row, which keeps the temporaries in the cache and lets each row skip its own rules."""
    rules = zip(*(x.tolist() for x in (scale(temperatures), top_ks, top_ps, min_ps)), strict=True)
    vocab_size = logits.shape[1]
    floors = [-math.inf] * len(logits)
    for row, (temperature, top_k, top_p, min_p) in enumerate(rules):
        if temperature and (1 <= top_k < vocab_size or top_p < 1 or min_p > 0):
            floors[row] = _floor(logits[row], temperature, top_k, top_p, min_p)
    exact = torch.tensor(floors, dtype=torch.float64, device=logits.device)
    rounded = exact.float()
    # Upwards: at a tiny temperature the next float down is far less probable.
    return torch.where(rounded < exact, rounded.nextafter(rounded.new_tensor(math.inf)), rounded)


def _floor(row: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    """Each rule keeps a prefix of the same ranking, so the joint floor is the highest of three."""
    row = without_nan(row)
    peak = float(row.amax())
    if math.isinf(peak):
        return -math.inf

    floor = peak + temperature * math.log(min(min_p, 1)) if min_p > 0 else -math.inf
    ranked = row.topk(top_k).values if 1 <= top_k < len(row) else None
    if top_p < 1:
        rate = math.log2(math.e) / max(temperature, 1e-30)
        return max(floor, _top_p_floor(row, ranked, peak, rate, max(top_p, 0)))
    return floor if ranked is None else max(floor, float(ranked[-1]))


def _top_p_floor(
    row: Tensor, ranked: Tensor | None, peak: float, rate: float, top_p: float
) -> float:
    """The last of the ranked logits that top-p keeps. The peak weighs 1.

    Without a ranking from top-k, only the bucket in which the mass passes top_p is sorted.
    """
    halvings = _halvings(row, peak, rate)
    weights = halvings.exp2()
    limit = top_p * float(weights.sum())
    if limit < 1:
        return peak
    if ranked is None:
        buckets = halvings.mul_(-BUCKETS_PER_HALVING).long()
        masses = weights.new_zeros(DEPTH * BUCKETS_PER_HALVING + 1, dtype=torch.float64)
        through = masses.scatter_add_(0, buckets, weights.double()).cumsum(0)
        # From this sum, so that rounding cannot put the limit past the last bucket.
        limit = top_p * float(through[-1])
        edge = int(torch.searchsorted(through, limit, right=True))
        limit -= float(through[edge - 1]) if edge else 0
        ranked = row.masked_select(buckets.short() == edge).sort(descending=True).values
    before = _halvings(ranked[:-1], peak, rate).exp2().cumsum(0, dtype=torch.float64)
    return float(ranked[torch.searchsorted(before, limit, right=True)])


def _halvings(logits: Tensor, peak: float, rate: float) -> Tensor:
    """log2 of the probability over the peak's."""
    return (logits - peak).mul_(rate).clamp_(min=-DEPTH)
