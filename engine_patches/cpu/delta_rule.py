"""The gated delta rule of Qwen3-Next and Qwen3.5, with the contracts of SGLang's Triton kernels.

A head's state S is [value size, key size]. Each token decays it by exp(g), adds the outer product
of beta * (v - S k) and k, and puts out S q.
"""

from itertools import pairwise

import torch
from torch.nn.functional import softplus

from .states import require_chains

CHUNK = 64  # tokens; SGLang finds a prefill's checkpoints by this size


def fused_gdn_gating(
    A_log: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    dt_bias: torch.Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """g and beta, each [1, tokens, heads]."""
    g = -A_log.float().exp() * softplus(a.float() + dt_bias, beta, threshold)
    return g[None], b.float().sigmoid()[None]


def _for_value_heads(x: torch.Tensor, heads: int, normalize: bool) -> torch.Tensor:
    """Queries or keys, [..., key heads, size], in float32 and with a head for each value head."""
    x = x.float()
    if normalize:
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    return x.repeat_interleave(heads // x.shape[-2], -2)


def chunk_gated_delta_rule(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor,
    initial_state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    head_first: bool,
    use_qk_l2norm_in_kernel: bool,
    inplace_update: bool,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    """A prefill of [1, tokens, heads, size]: the outputs, and the state before each chunk."""
    if head_first:
        raise NotImplementedError("the CPU platform's delta rule takes tokens first")
    queries, keys = (_for_value_heads(x, v.shape[2], use_qk_l2norm_in_kernel) for x in (q, k))
    inputs = queries * k.shape[-1] ** -0.5, keys, v.float(), g[..., None], beta[..., None]
    by_head = [x[0].transpose(0, 1) for x in inputs]
    outputs, checkpoints = [], []
    spans = pairwise(cu_seqlens.tolist())
    for (start, end), slot in zip(spans, initial_state_indices.tolist(), strict=True):
        state = initial_state[slot].to(torch.float32, copy=True)
        for first in range(start, end, CHUNK):
            checkpoints.append(state)
            out, state = _chunk(state, *(x[:, first : min(first + CHUNK, end)] for x in by_head))
            outputs.append(out.transpose(0, 1))
        if inplace_update:
            initial_state[slot] = state
    return torch.cat(outputs)[None].to(q.dtype), None, torch.stack(checkpoints)[None].to(q.dtype)


def _chunk(state: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's update is linear in those before it, so one triangular solve gives them all."""
    q, k, v, g, beta = inputs
    total = g.cumsum(1)
    from_start = total.exp()
    between = (total - total.mT).tril().exp().tril()  # [i, j]: the decay from token j to token i
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - from_start * (k @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    out = from_start * (q @ state.mT) + (between * (q @ k.mT)) @ updates
    return out, from_start[:, -1:] * state + (updates.mT * between[:, -1:]) @ k


def _step(state: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """One token of each sequence. Updates `state` in place."""
    q, k, v, g, beta = inputs
    state *= g.exp()[..., None, None]
    update = beta[..., None] * (v - (state * k[..., None, :]).sum(-1))
    state += update[..., None] * k[..., None, :]
    return (state * q[..., None, :]).sum(-1)


def decode(
    *,
    mixed_qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    scale: float,
    initial_state: torch.Tensor,
    out: torch.Tensor,
    ssm_state_indices: torch.Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A decode step. A row of `mixed_qkv` is a token's queries, keys and values, end to end."""
    heads, value_size, key_size = initial_state.shape[1:]
    qk, v = mixed_qkv.tensor_split([-heads * value_size], 1)
    q, k = (
        _for_value_heads(torch.unflatten(x, 1, (-1, key_size)), heads, use_qk_l2norm_in_kernel)
        for x in qk.chunk(2, 1)
    )
    g, beta = fused_gdn_gating(A_log, a, b, dt_bias)
    state = initial_state[ssm_state_indices].float()
    out[:, 0] = _step(state, q * scale, k, torch.unflatten(v, 1, (heads, -1)), g[0], beta[0])
    initial_state[ssm_state_indices] = state.to(initial_state.dtype)
    return out, initial_state


def verify(
    *,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    initial_state_source: torch.Tensor,
    initial_state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    use_qk_l2norm_in_kernel: bool,
    softplus_beta: float,
    softplus_threshold: float,
    is_kda: bool,
    disable_state_update: bool,
    intermediate_states_buffer: torch.Tensor,
    intermediate_state_indices: torch.Tensor,
    cache_steps: int,
    retrieve_parent_token: torch.Tensor | None,
) -> torch.Tensor:
    """A verify step of `cache_steps` rows a sequence. It saves the state after every row."""
    require_chains(retrieve_parent_token)
    if is_kda or not disable_state_update:
        raise NotImplementedError("the CPU platform has this kernel for Qwen's verify steps only")
    count = len(cu_seqlens) - 1
    queries, keys = (_for_value_heads(x, v.shape[2], use_qk_l2norm_in_kernel) for x in (q, k))
    gates = fused_gdn_gating(A_log, a, b, dt_bias, softplus_beta, softplus_threshold)
    inputs = queries * k.shape[-1] ** -0.5, keys, v, *gates
    by_sequence = [x[0].unflatten(0, (count, cache_steps)) for x in inputs]
    state = initial_state_source[initial_state_indices[:count]].float()
    saved, rows = intermediate_states_buffer, intermediate_state_indices[:count]
    outputs = []
    for step in range(cache_steps):
        outputs.append(_step(state, *(x[:, step] for x in by_sequence)))
        saved[rows, step] = state.to(saved.dtype)
    return torch.stack(outputs, 1).view(v.shape).to(q.dtype)
