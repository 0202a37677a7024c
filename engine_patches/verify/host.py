"""Sampling in torch, for devices on which reading a value costs nothing."""

import math

import torch
from torch import Tensor

from . import noise
from .noise import GROUP

# At most GROUP groups stay in the running on average, so a second try is rare.
FIRST_TRY = 4 * GROUP


def without_nan(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(-math.inf, math.inf, -math.inf)


# Most of the time goes to dispatching small operations, which this mode makes cheaper.
@torch.inference_mode()
def sample(
    logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, floors: Tensor | None
) -> Tensor:
    if floors is None:
        floors = torch.full((len(logits),), -math.inf, device=logits.device)
    logits, scale = without_nan(logits), noise.scale(temperatures)
    sampled = scale > 0
    if sampled.all():
        return _draw(logits, scale, seeds, positions, floors)
    peaks, draws = logits.max(1)
    draws = torch.where(peaks >= floors, draws, 0)
    if sampled.any():
        draws[sampled] = _draw(*(x[sampled] for x in (logits, scale, seeds, positions, floors)))
    return draws


def _draw(
    logits: Tensor, scale: Tensor, seeds: Tensor, positions: Tensor, floors: Tensor
) -> Tensor:
    """Score only the groups whose bound reaches the best score."""
    if short := -logits.shape[1] % GROUP:
        logits = torch.nn.functional.pad(logits, (0, short), value=-math.inf)
    peaks = torch.max_pool1d(logits, [GROUP])[:, :, None]
    logits = logits.reshape(len(logits), -1, GROUP)
    scale, floors = scale[:, None, None], floors[:, None, None]
    total = logits.shape[1]

    key = noise.row_key(seeds, positions)
    uniform, leader = noise.leaders(key, torch.arange(total, device=logits.device)[:, None])
    bounds = torch.where(peaks >= floors, peaks + scale * noise.ceiling(uniform), -math.inf)

    count = min(FIRST_TRY, total)
    while True:
        # In order of id, so that ties go to the lowest.
        groups = bounds.topk(count, 1, sorted=False).indices.sort(1).values
        values = logits.gather(1, groups.expand(-1, -1, GROUP))
        gumbel = noise.gumbel(key, groups, uniform.gather(1, groups), leader.gather(1, groups))
        scores = torch.where(values >= floors, values + scale.double() * gumbel, -math.inf)
        best, index = scores.flatten(1).max(1, keepdim=True)
        rivals = (bounds >= best[:, None].float()) & (bounds > -math.inf)
        needed = int(rivals.sum(1).max())
        if needed <= count:
            draws = groups[:, :, 0].gather(1, index // GROUP) * GROUP + index % GROUP
            return torch.where(best > -math.inf, draws, 0)[:, 0]
        count = needed
