"""Makes one chain of a gateway's draft and the engine's own, on the device.

Where one of them continues the other, the longer is verified. Where they differ, the gateway has
said beforehand for each of its tokens whether it should win.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..target.drafts import Plan
from .line_up import Chains, line_up, steps
from .transfer import to_device


class Stack(NamedTuple):
    chains: Chains
    # int64 [B, 1]: how many tokens of each draft the chain starts with.
    remote_lengths: Tensor
    local_lengths: Tensor


def stack(plan: Plan, width: int, positions: Tensor, last_runs: Tensor, local: Tensor) -> Stack:
    """`local`: int64 [B, length], shorter than `width`. The others are as for `line_up`."""
    assert plan.overrides is not None
    length, device = local.shape[1], local.device
    remote = line_up(plan, width, positions, last_runs)
    drafts, offered = remote.tokens[:, 1:], remote.lengths[:, None] - 1
    compatible = (drafts[:, :length] == local) | (steps(length, device) >= offered)
    agreed = compatible.cumprod(1).sum(1, keepdim=True)

    rows = to_device(np.concatenate((plan.rows[:, :1], plan.overrides), 1), device)
    passed = (positions[:, None] - rows[:, :1]).clamp_(0, plan.lag)
    overrides = rows.gather(1, 1 + passed + agreed.clamp(max=length - 1)).bool()
    remote_lengths = torch.where(overrides | (agreed == length), offered, agreed)
    local_lengths = torch.where(overrides, agreed, length)

    from_local = steps(length, device) < local_lengths
    drafts[:, :length] = torch.where(from_local, local, drafts[:, :length])
    lengths = torch.maximum(remote_lengths, local_lengths).add_(1).int().view(-1)
    return Stack(Chains(remote.tokens, lengths), remote_lengths, local_lengths)
