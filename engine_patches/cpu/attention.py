"""Causal attention for prefill, decode and ragged verify steps, over the new tokens only.

SGLang's own torch back end has no verify mode, and computes the cached prefix's queries again.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch.nn.functional import pad, scaled_dot_product_attention

from . import kernels


class CpuAttention(TorchNativeAttnBackend):  # type: ignore[misc]
    needs_cpu_seq_lens = False
    max_context_len = 0  # SGLang sizes a mask by it, which is not read here

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        """`drafted`: tokens of a drafter's own steps, which a batch's lengths leave out."""
        super().__init__(runner)
        self._drafted = drafted

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        totals, mode = forward_batch.seq_lens.long(), forward_batch.forward_mode
        if mode.is_target_verify():
            # Only SPECTRE's steps can be ragged, and not those that DP attention has padded.
            info = forward_batch.spec_info
            widths = getattr(info, "lengths", None)
            if widths is None or len(widths) < len(totals):
                widths = torch.full_like(totals, info.draft_token_num)
            totals = totals + widths
        elif mode.is_decode_or_idle():
            widths = torch.ones_like(totals)
            totals = totals + self._drafted
        else:
            widths = forward_batch.extend_seq_lens.long()
        table = self.req_to_token_pool.req_to_token
        # Kept here because the structure holds only their addresses.
        self._columns = [t.contiguous() for t in (widths, totals, forward_batch.req_pool_indices)]
        self._columns[2] = self._columns[2].long()
        addresses = [column.data_ptr() for column in self._columns]
        self.sequences = kernels.Sequences(
            len(totals), *addresses, table.data_ptr(), table.stride(0)
        )

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """The length of the sequences that DP attention pads a batch with."""
        return 1

    def kernels_for(self, layer: Any) -> kernels.Kernels | None:
        """The C kernels, if they can do this layer's attention."""
        keys = self.token_to_kv_pool.get_key_buffer(layer.layer_id)
        fits = (
            keys.shape[1:] == (layer.tp_k_head_num, layer.v_head_dim)
            and keys.is_contiguous()
            and layer.qk_head_dim == layer.v_head_dim <= kernels.MAX_HEAD_DIM
            and layer.qk_head_dim % 8 == 0
            and self.req_to_token_pool.req_to_token.dtype == torch.int32
            and _window(layer) is None
        )
        return kernels.load(keys.dtype) if fits else None

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if layer.is_cross_attention or layer.attn_type != AttentionType.DECODER:
            decoding = forward_batch.forward_mode.is_decode()
            stock = super().forward_decode if decoding else super().forward_extend
            result: torch.Tensor = stock(q, k, v, layer, forward_batch, save_kv_cache)
            return result
        pool = self.token_to_kv_pool
        if save_kv_cache and k is not None:
            where = KVWriteLoc(forward_batch.out_cache_loc, self.swa_out_cache_loc)
            pool.set_kv_buffer(layer, where, k, v)
        keys, values = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
        queries = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim).float().contiguous()
        if sinks is None and (library := self.kernels_for(layer)):
            out = torch.empty_like(queries)
            shape = (layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, layer.scaling)
            library.call(
                "attention", queries, queries.stride(0), keys, values, out, self.sequences, *shape
            )
        else:
            out = self._in_torch(queries, keys, values, layer, sinks)
        return out.flatten(1).to(q.dtype)

    forward_decode = forward_extend

    def _in_torch(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        layer: Any,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        widths, totals, table_rows = (column.tolist() for column in self._columns)
        window = _window(layer)
        outputs = []
        *pieces, padding = torch.split(queries, [*widths, len(queries) - sum(widths)])
        for query, total, row in zip(pieces, totals, table_rows, strict=True):
            # A sliding-window pool has given away the slots of earlier tokens.
            first = 0 if window is None else max(0, total - len(query) - window)
            slots = self.req_to_token_pool.req_to_token[row, first:total].long()
            earlier = len(slots) - len(query)
            visible = torch.ones(len(query), len(slots), dtype=torch.bool).tril(earlier)
            if window is not None:
                visible = visible.triu(earlier - window)
                if self.use_sliding_window_kv_pool:
                    slots = self.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
            # In float32: torch's bf16 path is three times slower for a single query.
            inputs = (query, keys[slots].float(), values[slots].float())
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in inputs)
            if sinks is not None:
                k, v, visible = _with_sinks(k, v, visible, sinks)
            out = scaled_dot_product_attention(
                q, k, v, attn_mask=visible, scale=layer.scaling, enable_gqa=True
            )
            outputs.append(out[0].transpose(0, 1))
        # DP attention can add rows that belong to no sequence.
        return torch.cat([*outputs, padding.new_zeros(*padding.shape[:2], values.shape[2])])


def _with_sinks(
    keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, sinks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A head's sink is the score of one more token, whose value is zero. Returns a float mask."""
    mask = torch.zeros(len(sinks), len(visible), visible.shape[1] + 1)
    mask[..., :-1].masked_fill_(~visible, -torch.inf)
    mask[..., -1] = sinks[:, None]
    return pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1)), mask[None]


def _window(layer: Any) -> int | None:
    """How many earlier tokens a sliding-window layer sees."""
    size: int | None = layer.sliding_window_size
    return size if size is not None and size > -1 else None
