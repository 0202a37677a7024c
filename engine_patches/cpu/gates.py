"""The gates and projection splits that Qwen's models run as Triton kernels on every platform."""

from typing import Any

import torch
from torch.nn.functional import rms_norm, silu


def gated_norm(norm: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """The forward pass of a linear-attention layer's output norm."""
    activation = torch.sigmoid if norm.activation == "sigmoid" else silu
    normed = rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)
    return (normed * activation(gate.float())).to(x.dtype)


def fused_sigmoid_mul(
    attn_output: torch.Tensor, gate: torch.Tensor, inplace: bool = False
) -> torch.Tensor:
    out = attn_output if inplace else attn_output.clone()
    return out.mul_(gate.float().sigmoid().reshape(out.shape))


def fused_gate_sigmoid_mul_add(
    hidden_states: torch.Tensor,
    gate_weight: torch.Tensor,
    shared_output: torch.Tensor,
    final_hidden_states: torch.Tensor,
) -> None:
    """Adds the shared expert's output to that of the routed experts."""
    gate = (hidden_states.float() @ gate_weight.float()).sigmoid()
    final_hidden_states += gate[:, None] * shared_output


def split_grouped(
    mixed_qkvz: torch.Tensor,
    mixed_ba: torch.Tensor,
    num_heads_qk: int,
    num_heads_v: int,
    head_qk: int,
    head_v: int,
) -> tuple[torch.Tensor, ...]:
    """Qwen3-Next's projections come grouped by key head. Returns qkv, z, b and a."""
    values = num_heads_v // num_heads_qk * head_v
    groups = torch.unflatten(mixed_qkvz, 1, (num_heads_qk, -1))
    q, k, v, z = (x.flatten(1) for x in torch.split(groups, [head_qk, head_qk, values, values], 2))
    b, a = (x.flatten(1) for x in torch.unflatten(mixed_ba, 1, (num_heads_qk, -1)).chunk(2, 2))
    return torch.cat([q, k, v], 1), torch.unflatten(z, 1, (num_heads_v, head_v)), b, a


def split_contiguous(
    mixed_qkvz: torch.Tensor,
    mixed_ba: torch.Tensor,
    num_heads_qk: int,
    num_heads_v: int,
    head_qk: int,
    head_v: int,
) -> tuple[torch.Tensor, ...]:
    """The same for Qwen3.5, whose projections come one after the other."""
    qkv, z = mixed_qkvz.tensor_split([-num_heads_v * head_v], 1)
    parts = qkv, torch.unflatten(z, 1, (num_heads_v, head_v)), *mixed_ba.chunk(2, 1)
    return tuple(part.contiguous() for part in parts)
