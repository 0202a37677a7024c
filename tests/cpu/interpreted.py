"""The stand-ins for recurrent state against SGLang's Triton kernels. test_stand_ins.py runs this.

Each pair gets equal arguments, and must return the same and leave the same in them.
"""

import copy
from importlib import import_module

import pytest
import torch
import triton.language as tl

from spectre.engine_patches.cpu.stand_ins import KERNELS

SLOTS, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, CHANNELS = 5, 1, 2, 16, 32, 24


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def compare(name, *args, **kwargs):
    (module,) = (module for module, functions in KERNELS.items() if name in functions)
    kernel = getattr(import_module(f"sglang.kernels.ops.{module}"), name)
    assert kernel is not KERNELS[module][name]
    outcomes = []
    for function in (KERNELS[module][name], kernel):
        positional, named = copy.deepcopy((args, kwargs))
        result = function(*positional, **named)
        tensors = [value for value in (*positional, *named.values()) if torch.is_tensor(value)]
        outcomes.append((result, tensors))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def convolution():
    return {"weight": torch.randn(CHANNELS, 4), "bias": None, "activation": "silu"}


def test_convolution_of_a_prefill():
    compare(
        "causal_conv1d_fn",
        torch.randn(14, CHANNELS).T,
        **convolution(),
        conv_states=torch.randn(SLOTS, CHANNELS, 3),
        query_start_loc=indices(0, 2, 3, 14),
        seq_lens_cpu=[2, 1, 11],
        cache_indices=indices(4, 1, 2),
        has_initial_state=torch.tensor([True, False, True]),
    )


@pytest.mark.parametrize("width", [None, 2, 5], ids=["decode", "narrow", "wide"])
def test_convolution_of_a_step(width):
    x, windows = torch.randn(2, CHANNELS), {}
    if width:
        x = torch.randn(2, width, CHANNELS).mT
        windows["intermediate_conv_window"] = torch.zeros(3, 5, CHANNELS, 3)
        windows["intermediate_state_indices"] = indices(0, 1)
    states = torch.randn(SLOTS, CHANNELS, 3)
    slots = indices(3, 1)
    compare("causal_conv1d_update", x, states, **convolution(), conv_state_indices=slots, **windows)


def gates(tokens):
    a, b = torch.randn(2, tokens, HEADS)
    return {"A_log": torch.randn(HEADS) - 3, "a": a, "b": b, "dt_bias": torch.randn(HEADS)}


def projections(tokens):
    q, k = torch.randn(2, 1, tokens, KEY_HEADS, KEY_SIZE)
    v = torch.randn(1, tokens, HEADS, VALUE_SIZE)
    return {"q": q, "k": k, "v": v, "use_qk_l2norm_in_kernel": True}


def states():
    return torch.randn(SLOTS, HEADS, VALUE_SIZE, KEY_SIZE)


def test_gates():
    compare("fused_gdn_gating", **gates(3))


def test_delta_rule_of_a_decode_step(monkeypatch):
    # The interpreter replaces tl.exp, but not an alias that was taken before.
    monkeypatch.setattr("sglang.kernels.ops.attention.fla.fused_recurrent.exp", lambda x: tl.exp(x))
    compare(
        "fused_recurrent_gated_delta_rule_packed_decode",
        mixed_qkv=torch.randn(2, 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE),
        **gates(2),
        scale=KEY_SIZE**-0.5,
        initial_state=states(),
        out=torch.zeros(2, 1, HEADS, VALUE_SIZE),
        ssm_state_indices=indices(3, 1),
        use_qk_l2norm_in_kernel=True,
    )


def test_delta_rule_of_a_verify_step_narrower_than_its_buffer():
    compare(
        "fused_sigmoid_gating_delta_rule_update",
        **gates(6),
        **projections(6),
        initial_state_source=states(),
        initial_state_indices=indices(3, 1),
        cu_seqlens=indices(0, 3, 6),
        softplus_beta=1.0,
        softplus_threshold=20.0,
        is_kda=False,
        disable_state_update=True,
        intermediate_states_buffer=torch.zeros(3, 4, HEADS, VALUE_SIZE, KEY_SIZE),
        intermediate_state_indices=indices(0, 1, 2),
        cache_steps=3,
        retrieve_parent_token=None,
    )


def test_checkpoints_of_a_decode_step():
    pools = torch.randn(2, SLOTS, CHANNELS, 3), torch.stack([states(), states()])
    wanted = torch.tensor([False, True])
    compare("track_mamba_states_all_layers", *pools, indices(3, 1), wanted, indices(2, 4), 2)
