"""Lines drafts up on the device, against tokens that the host has not read yet."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..target.drafts import Plan
from .batch import Accepted
from .transfer import to_device


class Chains(NamedTuple):
    """The input of a step."""

    tokens: Tensor  # int64 [B, width]: the last committed token, the draft, then any valid ids
    lengths: Tensor  # int32 [B]: how many of those count


def padded_runs(accepted: Accepted, width: int) -> Tensor:
    """int64 [B, width]: the tokens that a step committed, and then the last of them again."""
    tokens = accepted.tokens.long()
    if tokens.shape[1] == 1:
        return tokens.expand(-1, width)
    return tokens.gather(1, steps(width, tokens.device).minimum(accepted.counts[:, None] - 1))


def line_up(plan: Plan, width: int, positions: Tensor, last_runs: Tensor) -> Chains:
    """Keeps the rest of each draft that agrees with what the step in flight commits.

    `plan` has a row for each sequence, and `positions` are the answers' lengths. `last_runs` are
    the `padded_runs` of each sequence's last step, whoever drafted for it.
    """
    lag, device = plan.lag, positions.device
    rows = plan.rows[:, : 2 * lag + width + 1].copy()
    rows[:, 1 : lag + 2] = np.minimum(rows[:, 1 : lag + 2] + 1, width)
    known, lengths, drafts = to_device(rows, device).split_with_sizes(
        [1, lag + 1, lag + width - 1], 1
    )
    if lag:
        passed = (positions[:, None] - known).clamp_(0, lag)  # 0 if not in the step in flight
        differs = (drafts[:, :lag] != last_runs[:, :lag]) & (steps(lag, device) < passed)
        lengths = lengths.gather(1, passed).masked_fill_(differs.any(1, keepdim=True), 1)
        drafts = drafts.gather(1, passed + steps(width - 1, device))
    return Chains(torch.cat((last_runs[:, -1:], drafts), 1), lengths.int().view(-1))


@functools.cache
def steps(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)
