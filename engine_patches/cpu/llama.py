"""Runs a plain Llama's decoder layers through llama.c. Any other model keeps SGLang's code."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.llama import LlamaForCausalLM

from . import kernels
from .attention import CpuAttention


class _Llama(ctypes.Structure):
    _fields_ = (
        *[(n, c_int64) for n in ("depth", "hidden", "intermediate", "heads", "kv_heads", "dim")],
        *[(n, c_float) for n in ("epsilon", "scale")],
        *[(n, c_void_p) for n in ("layers", "final_norm", "rotations")],
    )


def _linears(layer: Any) -> tuple[Any, ...]:
    attention, mlp = layer.self_attn, layer.mlp
    return attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj


def fuse(model: Any) -> None:
    """The caller has ruled out model parallelism and LoRA."""
    if type(model) is not LlamaForCausalLM:
        return
    attention = model.model.layers[0].self_attn
    rope = attention.rotary_emb
    linears = [linear for layer in model.model.layers for linear in _linears(layer)]
    if (
        all(hasattr(linear, "packed") and linear.bias is None for linear in linears)
        and type(rope).forward_native is RotaryEmbedding.forward_native
        and rope.is_neox_style
        and rope.rotary_dim == attention.head_dim
        and attention.head_dim % 16 == 0
    ):
        model.model.forward = _FusedForward(model.model)


class _FusedForward:
    def __init__(self, body: Any) -> None:
        self._body, self._stock = body, body.forward
        self._pool: Any = None
        self._library: kernels.Kernels | None = None

    def _describe(self, backend: CpuAttention) -> None:
        """The KV pool is made after the model, so this waits for the first step."""
        body, pool = self._body, backend.token_to_kv_pool
        attention = body.layers[0].self_attn
        self._pool, self._dtype = pool, body.norm.weight.dtype
        same_type = pool.get_key_buffer(0).dtype == self._dtype
        self._library = backend.kernels_for(attention.attn) if same_type else None
        rows = []
        for index, layer in enumerate(body.layers):
            qkv, output, gate_up, down = _linears(layer)
            parts = layer.input_layernorm, qkv, output, layer.post_attention_layernorm
            tensors = [part.weight for part in (*parts, gate_up, down)]
            tensors += [pool.get_key_buffer(index), pool.get_value_buffer(index)]
            rows.append([tensor.data_ptr() for tensor in tensors])
        self._layers = torch.tensor(rows, dtype=torch.int64)  # as the C structure Layer
        self._rotations = attention.rotary_emb.cos_sin_cache.float().contiguous()
        self._model = _Llama(
            depth=len(rows),
            hidden=body.config.hidden_size,
            intermediate=body.config.intermediate_size,
            heads=attention.num_heads,
            kv_heads=attention.num_kv_heads,
            dim=attention.head_dim,
            epsilon=body.config.rms_norm_eps,
            scale=attention.scaling,
            layers=self._layers.data_ptr(),
            final_norm=body.norm.weight.data_ptr(),
            rotations=self._rotations.data_ptr(),
        )

    def __call__(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        backend = get_attn_backend()
        if isinstance(backend, CpuAttention) and backend.token_to_kv_pool is not self._pool:
            self._describe(backend)
        if self._library is None or self._body.layers_to_capture or not len(positions):
            return self._stock(input_ids, positions, forward_batch, input_embeds, pp_proxy_tensors)
        if int(positions.max()) >= len(self._rotations):
            raise IndexError("a position lies past the end of the model's rotary table")
        embedded = self._body.embed_tokens(input_ids) if input_embeds is None else input_embeds
        residual = embedded.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        out = torch.empty_like(residual)
        places = [t.long().contiguous() for t in (positions, forward_batch.out_cache_loc)]
        self._library.call(
            "llama", self._model, residual, out, len(out), *places, backend.sequences
        )
        return out.to(self._dtype)
