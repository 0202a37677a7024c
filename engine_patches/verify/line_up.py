"""Lines drafts up on the device, against tokens that the host has not read yet."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..target.drafts import Ints, Plan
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
    """Keeps the rest of each draft, or its branch, that agrees with the step in flight's tokens.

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
        missed, place = differs.max(1, keepdim=True)
        lengths = lengths.gather(1, passed).masked_fill_(missed, 1)
        drafts = drafts.gather(1, passed + steps(width - 1, device))
        if plan.branches is not None:
            its_length, first, its_draft = _branches_at(plan.branches, width, place)
            taken = missed & (place + 1 == passed) & (first == last_runs.gather(1, place))
            lengths = its_length.where(taken, lengths)
            drafts = its_draft.where(taken, drafts)
    return Chains(torch.cat((last_runs[:, -1:], drafts), 1), lengths.int().view(-1))


def _branches_at(branches: Ints, width: int, place: Tensor) -> tuple[Tensor, ...]:
    """Of each sequence's branch there: the chain's length, its first token, and the others."""
    rows = branches[..., : 1 + width].copy()
    rows[..., 0] = np.minimum(rows[..., 0] + 1, width)
    chosen = to_device(rows, place.device).gather(1, place[..., None].expand(-1, 1, 1 + width))
    return chosen[:, 0].split_with_sizes([1, 1, width - 1], 1)


@functools.cache
def steps(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)
