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


def last_tokens(last_step: Accepted) -> Tensor:
    """int64 [B, 1]."""
    return last_step.tokens.gather(1, last_step.counts[:, None].long() - 1).long()


def line_up(plan: Plan, width: int, positions: Tensor, last_step: Accepted) -> Chains:
    """Keeps the rest of each draft that agrees with what the step in flight commits.

    `plan` has a row for each sequence. `positions` are the answers' lengths, and `last_step` is
    what each sequence's last step committed, whoever drafted for it.
    """
    lag, device = plan.lag, positions.device
    lengths = np.minimum(plan.limits, width - 1) + 1
    columns = plan.positions[:, None], lengths, plan.tokens[:, : lag + width - 1]
    uploaded = to_device(np.concatenate(columns, axis=1), device)
    known, length_by_count, drafts = uploaded.split_with_sizes([1, lag + 1, lag + width - 1], 1)
    if not lag:
        tokens = torch.cat((last_tokens(last_step), drafts), 1)
        return Chains(tokens, length_by_count[:, 0].int())

    # 0 for a sequence that is not in the step in flight.
    passed = (positions[:, None] - known).clamp_(0, lag)
    differs = (drafts[:, :lag] != last_step.tokens[:, :lag]) & (_steps(lag, device) < passed)
    kept = length_by_count.gather(1, passed)[:, 0].masked_fill_(differs.any(1), 1)
    rest = drafts.gather(1, passed + _steps(width - 1, device))
    return Chains(torch.cat((last_tokens(last_step), rest), 1), kept.int())


@functools.cache
def _steps(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)
