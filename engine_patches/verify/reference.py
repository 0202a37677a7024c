"""The definition: noise for every token, and a full sort. For tests and as a baseline."""

import math

import torch
from torch import Tensor

from . import noise
from .batch import Accepted, Batch


def verify(logits: Tensor, batch: Batch, floors: Tensor | None = None) -> Accepted:
    rows = torch.arange(len(logits), device=logits.device)
    starts = batch.starts.long()
    # Padding is sampled as if it belonged to a sequence; the walk never looks at its draws.
    owners = (torch.searchsorted(starts, rows, right=True) - 1).clamp(min=0)
    seeds, positions = batch.seeds[owners].long(), batch.positions[owners] + rows - starts[owners]
    return walk(sample(logits, batch.temperatures[owners], seeds, positions, floors), batch)


def walk(draws: Tensor, batch: Batch) -> Accepted:
    """Commit each sequence's draws, up to the first that differs from the draft."""
    steps = torch.arange(batch.width, device=draws.device)
    rows = batch.starts[:, None] + steps
    last = len(draws) - 1
    drawn = draws[rows.clamp(max=last)]
    drafted = batch.tokens[(rows + 1).clamp(max=last)]
    agrees = (drawn == drafted) & (steps + 1 < batch.lengths[:, None])
    counts = (torch.where(agrees, batch.width - 1, steps).amin(1) + 1).minimum(batch.lengths)
    return Accepted(counts.int(), torch.where(steps < counts[:, None], drawn, 0).int())


def gumbel(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    key = noise.row_key(seeds, positions)
    groups = torch.arange(-(-vocab_size // noise.GROUP), device=seeds.device)[None, :, None]
    return noise.gumbel(key, groups, *noise.leaders(key, groups)).flatten(1)[:, :vocab_size]


def sample(
    logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, floors: Tensor | None
) -> Tensor:
    allowed = ~logits.isnan() if floors is None else logits >= floors[:, None]
    scale = noise.scale(temperatures).double()[:, None]
    scores = logits.double() + scale * gumbel(seeds, positions, logits.shape[1])
    return torch.where(allowed, scores, -math.inf).argmax(1)


def find_floors(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor
) -> Tensor:
    ranked = torch.where(logits.isnan(), -math.inf, logits.double()).sort(descending=True).values
    probs = torch.softmax(ranked / temperatures[:, None], 1)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    kept = (ranks < top_ks[:, None]) | (top_ks[:, None] < 1)
    kept &= (probs.cumsum(1) - probs <= top_ps[:, None]) | (top_ps[:, None] >= 1)
    kept &= probs >= probs[:, :1] * min_ps[:, None]
    floors = torch.where(kept, ranked, ranked[:, :1]).amin(1)
    return torch.where((temperatures > 0) & ranked[:, 0].isfinite(), floors, -math.inf).float()
