"""The short causal convolution of linear-attention layers, with the Triton kernels' contracts.

A state is a channel's last inputs: [slots, channels, kernel width - 1].
"""

from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import silu

from .states import require_chains


def _convolve(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    """`inputs` is [..., channels, state and new tokens]; the result has the new tokens only."""
    windows = inputs.float().unfold(-1, weight.shape[1], 1)
    out = (windows * weight[:, None]).sum(-1)
    if bias is not None:
        out += bias[:, None]
    return silu(out) if activation else out


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens_cpu: Any,
    cache_indices: torch.Tensor,
    has_initial_state: torch.Tensor,
    activation: str | None,
) -> torch.Tensor:
    """A prefill. `x` is [channels, tokens], with the sequences end to end."""
    out = torch.empty_like(x)
    spans = pairwise(query_start_loc.tolist())
    columns = spans, cache_indices.tolist(), has_initial_state.tolist()
    for (start, end), slot, continues in zip(*columns, strict=True):
        state = conv_states[slot]
        inputs = torch.cat([state if continues else torch.zeros_like(state), x[:, start:end]], 1)
        out[:, start:end] = _convolve(inputs, weight, bias, activation)
        state.copy_(inputs[:, -state.shape[1] :])
    return out


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    *,
    conv_state_indices: torch.Tensor,
    intermediate_conv_window: torch.Tensor | None = None,
    intermediate_state_indices: torch.Tensor | None = None,
    **tree: torch.Tensor | None,
) -> torch.Tensor:
    """A decode step, [sequences, channels], or a verify step, [sequences, channels, width].

    The state moves past every row, so a verify step has to be followed by a commit.
    """
    require_chains(*tree.values())
    rows = x if x.dim() == 3 else x[..., None]
    kept = conv_state.shape[2]
    inputs = torch.cat([conv_state[conv_state_indices], rows], 2)
    conv_state[conv_state_indices] = inputs[..., -kept:]
    if intermediate_conv_window is not None:
        for step in range(rows.shape[2]):
            window = inputs[..., step + 1 : step + 1 + kept]
            intermediate_conv_window[intermediate_state_indices, step] = window
    # With the strides of `x`, which the caller relies on.
    return torch.empty_like(x).copy_(_convolve(inputs, weight, bias, activation).view(x.shape))
