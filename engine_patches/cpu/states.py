"""Copies between the slots of recurrent state, with the contracts of SGLang's Triton kernels."""

import torch


def require_chains(*links: torch.Tensor | None) -> None:
    if any(link is not None for link in links):
        raise NotImplementedError("the CPU platform verifies chains of drafts, not trees")


def scatter_with_mask(
    dst: torch.Tensor,
    src: torch.Tensor,
    dst_indices_raw: torch.Tensor,
    step_indices_raw: torch.Tensor,
    src_indices_raw: torch.Tensor | None = None,
) -> None:
    """Commits a verify step: dst[:, slot] = src[:, sequence, step], except where step is -1."""
    rows = torch.arange(len(step_indices_raw)) if src_indices_raw is None else src_indices_raw
    wanted = (step_indices_raw >= 0) & (dst_indices_raw >= 0)
    dst[:, dst_indices_raw[wanted]] = src[:, rows[wanted], step_indices_raw[wanted]]


def track_mamba_states_all_layers(
    conv_states_pool: torch.Tensor,
    ssm_states_pool: torch.Tensor,
    cache_indices: torch.Tensor,
    mamba_track_mask: torch.Tensor,
    mamba_track_indices: torch.Tensor,
    batch_size: int,
    check_freed_slots: bool = False,
) -> None:
    """Takes the prefix cache's checkpoints in a decode step."""
    sources, targets = cache_indices[:batch_size], mamba_track_indices[:batch_size]
    wanted = mamba_track_mask[:batch_size].bool()
    if check_freed_slots:
        wanted = wanted & (sources >= 0) & (targets >= 0)
    for pool in (conv_states_pool, ssm_states_pool):
        pool[:, targets[wanted]] = pool[:, sources[wanted]]
