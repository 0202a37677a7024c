"""Lets SGLang's EAGLE, EAGLE3, NEXTN and STANDALONE workers run on a CPU, for chains of drafts.

The workers are SGLang's. Their kernels are written for trees, and for a chain each is a line or two
of torch.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from .attention import CpuAttention


class DraftSteps:
    """The attention of each of a drafter's steps but the last, whose token is not read again."""

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [CpuAttention(runner, step) for step in range(1, steps)]

    @property
    def needs_cpu_seq_lens(self) -> bool:
        return CpuAttention.needs_cpu_seq_lens

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)


def install() -> None:
    from sglang.srt.managers import overlap_utils
    from sglang.srt.speculative import eagle_utils, eagle_worker_common, spec_utils
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    def decode_backend(factory: Any) -> DraftSteps | None:
        steps = factory.speculative_num_steps
        return DraftSteps(factory.draft_model_runner, steps) if steps > 1 else None

    DraftBackendFactory.create_decode_backend = decode_backend
    DraftBackendFactory.create_draft_extend_backend = lambda _: None  # the runner's own serves
    eagle_utils.build_tree_kernel_efficient_func = _link_chains
    eagle_utils.verify_tree_greedy_func = _verify_chains
    eagle_utils._verify_uses_greedy = lambda **_: True  # as on SGLang's own CPU platform
    eagle_worker_common.assign_draft_cache_locs_contiguous_func = _assign_draft_slots
    eagle_worker_common.fill_bonus_tokens_func = _fill_bonus_tokens
    overlap_utils.gather_spec_extras = _gather
    vars(torch.cuda)["synchronize"] = lambda *_: None  # models call it as they share a weight
    # Compiling it would hold up the first request for a minute.
    spec_utils._select_top_k_tokens_later = inspect.unwrap(spec_utils._select_top_k_tokens_later)


def next_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    draft_token_num: int,
    **_: Any,
) -> Tensor:
    """The KV slots of each request's next tokens."""
    columns = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], columns].flatten().long()


def _assign_draft_slots(
    rows: Tensor, table: Tensor, lengths: Tensor, slots: Tensor, topk: int, count: int, **_: Any
) -> None:
    slots.copy_(next_slots(rows, table, lengths, count))


def _link_chains(
    parents: Tensor,
    ranks: Tensor,
    lengths: Tensor,
    mask: Tensor,
    positions: Tensor,
    rows: Tensor,
    children: Tensor,
    *_: Any,
) -> None:
    """The mask stays as it is, since attention on this platform is always causal."""
    depths = torch.arange(rows.shape[1])
    positions.copy_((lengths[:, None] + depths).flatten())
    rows.copy_(torch.arange(rows.numel()).view_as(rows))
    children[:, :-1] = depths[1:]


def _verify_chains(
    predicts: Tensor, candidates: Tensor, retrieve_index: Tensor, target_predict: Tensor, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    kept = torch.arange(candidates.shape[1]) <= accepted[:, None]
    rows = torch.where(kept, retrieve_index, -1)
    return target_predict.flatten().to(predicts.dtype), rows.int(), accepted.int()


def _fill_bonus_tokens(tokens: Tensor, counts: Tensor, bonus: Tensor, *_: int) -> None:
    bonus.copy_(tokens.gather(1, counts.long()[:, None] - 1).flatten())


def _gather(indices: Tensor, *buffers: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if buffer is None else buffer[indices] for buffer in buffers)
