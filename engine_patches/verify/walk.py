"""Between sequences and rows, in torch: which rows to sample, and how much of a draft to keep."""

from collections.abc import Callable

import torch
from torch import Tensor

from .batch import Accepted, Batch

# Takes logits, then temperatures, seeds, positions and floors by row. Gives a token for each row.
Sampler = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


def sample_and_walk(
    sample: Sampler, logits: Tensor, batch: Batch, floors: Tensor | None
) -> Accepted:
    rows = torch.arange(len(logits), device=logits.device)
    starts = batch.starts.long()
    owners = (torch.searchsorted(starts, rows, right=True) - 1).clamp(min=0)
    steps = rows - starts[owners]
    # Padding counts as greedy, which is cheapest, and the walk never looks at its draws.
    in_use = (steps >= 0) & (steps < batch.lengths[owners])
    temperatures = torch.where(in_use, batch.temperatures[owners], 0.0)
    seeds, positions = batch.seeds[owners].long(), batch.positions[owners] + steps
    return walk(sample(logits, temperatures, seeds, positions, floors), batch)


def walk(draws: Tensor, batch: Batch) -> Accepted:
    """Commit each sequence's draws, up to the first that differs from the draft."""
    steps = torch.arange(batch.width, device=draws.device)
    rows = batch.starts[:, None] + steps
    last = len(draws) - 1
    drawn = draws[rows.clamp(max=last)]
    drafted = batch.tokens[(rows + 1).clamp(max=last)]
    agrees = (drawn == drafted) & (steps + 1 < batch.lengths[:, None])
    counts = torch.where(agrees, batch.width - 1, steps).amin(1) + 1
    return Accepted(counts.int(), torch.where(steps < counts[:, None], drawn, 0).int())
