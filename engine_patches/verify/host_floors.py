"""Top-k, top-p and min-p floors in torch, with no full sort."""

import math

import torch
from torch import Tensor

from .host import without_nan
from .noise import scale

# Top-p weighs tokens in buckets of 1/64 nat below the peak. All beyond 32 nats share the last.
BUCKETS_PER_NAT = 64
BUCKETS = 2048


def find_floors(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor
) -> Tensor:
    """Each rule keeps a prefix of the same ranking, so the joint floor is the highest of three."""
    logits, temperatures = without_nan(logits), scale(temperatures)
    peaks = logits.amax(1)
    active = (temperatures > 0) & peaks.isfinite()
    floors = _min_p_floors(peaks, temperatures, min_ps)

    by_k = active & (top_ks >= 1) & (top_ks < logits.shape[1])
    if by_k.any():
        ks = top_ks[by_k].long()
        ranked = _rows(logits, by_k).topk(int(ks.max())).values
        floors[by_k] = floors[by_k].maximum(ranked.gather(1, ks[:, None] - 1)[:, 0])

    by_p = active & (top_ps < 1)
    if by_p.any():
        found = _top_p_floors(_rows(logits, by_p), peaks[by_p], temperatures[by_p], top_ps[by_p])
        floors[by_p] = floors[by_p].maximum(found)
    return torch.where(active, floors, -math.inf)


def _rows(logits: Tensor, chosen: Tensor) -> Tensor:
    return logits if chosen.all() else logits[chosen]


def _min_p_floors(peaks: Tensor, temperatures: Tensor, min_ps: Tensor) -> Tensor:
    exact = peaks + temperatures.double() * min_ps.double().clamp(0, 1).log()
    floors = exact.float()
    # Rounded up: at a tiny temperature the next float down is far less probable.
    return torch.where(floors < exact, floors.nextafter(peaks), floors)


def _top_p_floors(logits: Tensor, peaks: Tensor, temperatures: Tensor, top_ps: Tensor) -> Tensor:
    """Find the bucket in which the mass passes top_p, and sort that bucket alone."""
    # The limit keeps exp away from denormal numbers, which are slow.
    gaps = (logits - peaks[:, None]).div_(temperatures[:, None]).clamp_(min=-80)
    weights = gaps.exp().double()
    buckets = gaps.mul_(-BUCKETS_PER_NAT).clamp_(max=BUCKETS - 1).long()
    masses = weights.new_zeros(len(logits), BUCKETS).scatter_add_(1, buckets, weights)
    through = masses.cumsum(1)
    limits = top_ps[:, None].clamp(min=0) * through[:, -1:]
    edge = torch.searchsorted(through, limits, right=True)

    rows, columns = (buckets == edge).nonzero(as_tuple=True)
    places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    members = logits.new_full((len(logits), int(places.max()) + 1), -math.inf)
    members[rows, places] = logits[rows, columns]
    ranked = members.sort(descending=True).values
    shares = ((ranked - peaks[:, None]) / temperatures[:, None]).exp().double()
    before = (through - masses).gather(1, edge) + shares.cumsum(1) - shares
    kept = (before <= limits) & (ranked > -math.inf)
    return torch.where(kept, ranked, ranked[:, :1]).amin(1)
