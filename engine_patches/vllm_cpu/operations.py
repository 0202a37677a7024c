"""The C++ operations that vLLM's CPU platform expects, in torch. For dense causal models."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def install() -> None:
    from vllm import _custom_ops as ops
    from vllm.platforms import cpu
    from vllm.v1.worker import cpu_worker

    native: Any = torch.ops._C
    native.init_cpu_memory_env = lambda nodes: None
    native.gelu_quick = None  # which a vision model looks up, and does not call
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _write_cache
    ops.cpu_attention_with_kv_cache = _attend
    # Only the V1 runner calls these three.
    native.compute_slot_mapping_kernel_impl = _map_slots
    native.greedy_argmax = lambda logits: logits.argmax(-1)
    native.fused_gumbel_argmax = _draw
    # Data-parallel ranks would each want a NUMA node.
    cpu.get_visible_memory_node = cpu_worker.get_visible_memory_node = lambda *_: [0]


def _draw(logits: Tensor, seeds: Tensor) -> Tensor:
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([row.multinomial(1, generator=generator) for row, generator in rows])


def _rows(query_start_loc: Tensor) -> Iterator[slice]:
    """Each request's rows in the batch."""
    starts = query_start_loc.tolist()
    return map(slice, starts, starts[1:])


def _map_slots(
    query_start_loc: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    for blocks, rows in zip(block_table, _rows(query_start_loc), strict=False):
        slots[rows] = blocks[positions[rows] // block_size] * block_size
        slots[rows] += positions[rows] % block_size


def _write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """A cache is [blocks, heads, block size, head size]. A row that pads has a negative slot."""
    rows = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, offset] = key[rows]
    value_cache[block, :, offset] = value[rows]


def _attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    **more: Any,
) -> None:
    biased = more["alibi_slopes"] is not None or more["s_aux"] is not None
    if biased or more["softcap"] or more["sliding_window"] > 0 or not more["causal"]:
        raise NotImplementedError("SPECTRE_CPU=1 runs only plain causal attention on vLLM")
    size = key_cache.shape[2]
    requests = zip(_rows(query_start_loc), block_table, seq_lens.tolist(), strict=False)
    for rows, blocks, length in requests:
        positions = torch.arange(length)
        places = blocks[positions // size], slice(None), positions % size
        sees = positions <= positions[length - len(query[rows]) :, None]
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            query[rows].transpose(0, 1),
            key_cache[places].transpose(0, 1),
            value_cache[places].transpose(0, 1),
            sees,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)
