"""The definition: noise for every token, and a full sort. For tests and as a baseline."""

import math

import torch
from torch import Tensor

from . import noise
from .batch import Accepted, Batch
from .walk import sample_and_walk


def verify(logits: Tensor, batch: Batch, floors: Tensor | None = None) -> Accepted:
    return sample_and_walk(sample, logits, batch, floors)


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
