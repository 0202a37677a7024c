"""Runs a GPT-2's blocks through gpt2.c."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend

from . import kernels
from .attention import CpuAttention


class _Gpt2(ctypes.Structure):
    _fields_ = (
        *[(n, c_int64) for n in ("depth", "hidden", "intermediate", "heads")],
        *[(n, c_float) for n in ("epsilon", "scale")],
        *[(n, c_void_p) for n in ("blocks", "final_weight", "final_bias")],
    )


def _parts(block: Any) -> tuple[Any, ...]:
    attention, mlp = block.attn, block.mlp
    return block.ln_1, attention.c_attn, attention.c_proj, block.ln_2, mlp.c_fc, mlp.c_proj


def fuse(model: Any) -> None:
    """The caller has ruled out model parallelism and LoRA."""
    if type(model).__name__ != "GPT2LMHeadModel" or not hasattr(model, "transformer"):
        return
    parts = [part for block in model.transformer.h for part in _parts(block)]
    if all(hasattr(part, "packed") or isinstance(part, torch.nn.LayerNorm) for part in parts):
        model.transformer.forward = _FusedForward(model.transformer)


class _FusedForward:
    def __init__(self, body: Any) -> None:
        self._body, self._stock = body, body.forward
        self._pool: Any = None
        self._library: kernels.Kernels | None = None

    def _describe(self, backend: CpuAttention) -> None:
        """The KV pool is made after the model, so this waits for the first step."""
        body, pool = self._body, backend.token_to_kv_pool
        first = body.h[0]
        self._pool, self._dtype = pool, body.ln_f.weight.dtype
        same_type = pool.get_key_buffer(0).dtype == self._dtype
        self._library = backend.kernels_for(first.attn.attn) if same_type else None
        rows = []
        for index, block in enumerate(body.h):
            tensors = [tensor for part in _parts(block) for tensor in (part.weight, part.bias)]
            tensors += [pool.get_key_buffer(index), pool.get_value_buffer(index)]
            rows.append([tensor.data_ptr() for tensor in tensors])
        self._blocks = torch.tensor(rows, dtype=torch.int64)  # as the C structure Block
        self._model = _Gpt2(
            depth=len(rows),
            hidden=body.embed_dim,
            intermediate=len(first.mlp.c_fc.bias),
            heads=first.attn.num_heads,
            epsilon=body.ln_f.eps,
            scale=first.attn.scale,
            blocks=self._blocks.data_ptr(),
            final_weight=body.ln_f.weight.data_ptr(),
            final_bias=body.ln_f.bias.data_ptr(),
        )

    def __call__(self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any) -> Any:
        backend = get_attn_backend()
        if isinstance(backend, CpuAttention) and backend.token_to_kv_pool is not self._pool:
            self._describe(backend)
        if self._library is None or not len(positions):
            return self._stock(input_ids, positions, forward_batch)
        residual = (self._body.wte(input_ids).float() + self._body.wpe(positions)).contiguous()
        out, slots = torch.empty_like(residual), forward_batch.out_cache_loc.long().contiguous()
        self._library.call("gpt2", self._model, residual, out, len(out), slots, backend.sequences)
        return out.to(self._dtype)
