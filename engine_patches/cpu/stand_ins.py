"""Puts torch functions in the place of the Triton kernels that a loaded model would launch.

Only the kernels are replaced. SGLang's back ends, pools and commit of verified states stay in use.
There are none for Mamba-2, Kimi's delta attention, sparse attention (DSA) or ReplaySSM.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

from . import convolution, delta_rule, gates, pinning, states

# By module under sglang.kernels.ops, then by name.
KERNELS: dict[str, dict[str, Callable[..., Any]]] = {
    "mamba.causal_conv1d_triton": {
        "causal_conv1d_fn": convolution.causal_conv1d_fn,
        "causal_conv1d_update": convolution.causal_conv1d_update,
    },
    "mamba.mamba_state_scatter_triton": {
        "fused_mamba_state_scatter_with_mask": states.scatter_with_mask,
        "fused_conv_window_scatter_with_mask": states.scatter_with_mask,
        "track_mamba_states_all_layers": states.track_mamba_states_all_layers,
        "_conv_multi_eligible": lambda pairs: False,  # bf16 has a fused form of the scatters
    },
    "attention.linear.fused_gdn_gating": {"fused_gdn_gating": delta_rule.fused_gdn_gating},
    "attention.fla.chunk": {"chunk_gated_delta_rule": delta_rule.chunk_gated_delta_rule},
    "attention.fla.fused_recurrent": {
        "fused_recurrent_gated_delta_rule_packed_decode": delta_rule.decode
    },
    "attention.linear.fused_sigmoid_gating_recurrent": {
        "fused_sigmoid_gating_delta_rule_update": delta_rule.verify
    },
    "attention.triton_gdn_fused_proj": {
        "fused_qkvzba_split_reshape_cat": gates.split_grouped,
        "fused_qkvzba_split_reshape_cat_contiguous": gates.split_contiguous,
    },
    "elementwise.elementwise": {
        "fused_sigmoid_mul": gates.fused_sigmoid_mul,
        "fused_gate_sigmoid_mul_add": gates.fused_gate_sigmoid_mul_add,
    },
}


def install(model: torch.nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    if any(hasattr(module, "attn_mqa") for module in modules):
        _absorb_latent_attention()
    attentions = [(module, getattr(module, "attn", None)) for module in modules]
    if layers := [layer for layer, attn in attentions if isinstance(attn, RadixLinearAttention)]:
        _replace_linear_attention(layers)


def _absorb_latent_attention() -> None:
    """In MLA's absorbed form, keys and values are read from the pool like any other layer's."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


def _replace_linear_attention(layers: list[Any]) -> None:
    # SGLang's default is bf16 whatever the model's type, and its prefill needs the two to agree.
    dtype = str(layers[0].attn.conv_weights.dtype).removeprefix("torch.")
    os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", dtype)
    pinning.turn_off()
    for module, functions in KERNELS.items():
        for name, function in functions.items():
            _replace(f"sglang.kernels.ops.{module}", name, function)
    for layer in layers:
        layer.norm.forward = functools.partial(gates.gated_norm, layer.norm)


def _replace(module: str, name: str, function: Callable[..., Any]) -> None:
    """Also in the modules that have imported it by name."""
    kernel = getattr(import_module(module), name)
    for path, loaded in list(sys.modules.items()):
        if path.startswith("sglang.") and vars(loaded).get(name) is kernel:
            setattr(loaded, name, function)
