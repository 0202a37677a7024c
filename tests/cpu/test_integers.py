"""What multiplying a bf16 model's matrices in 16-bit integers costs in accuracy."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from spectre.engine_patches.cpu import kernels
from spectre.engine_patches.cpu.packing import PackedWeight
from tests.engine.servers import SMALL

QUESTION = "Why is the sky blue? Then write `def add(a, b)`, and say 12345 in German."


@pytest.fixture(scope="module")
def pack():
    library = kernels.load(torch.bfloat16)
    if not library.scale_bytes(8):
        pytest.skip("this processor multiplies in float32")
    return lambda weight: PackedWeight(weight.to(torch.bfloat16, copy=True), library)


@torch.no_grad()
def test_a_real_models_error_is_far_below_that_of_torchs_bf16(pack):
    messages = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(SMALL).apply_chat_template(messages, return_dict=True)
    ids = torch.tensor([prompt["input_ids"]])
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    packed = {m: pack(m.weight) for m in model.modules() if isinstance(m, torch.nn.Linear)}
    shares, largest = [], []

    def compare(layer, inputs, exact):
        """With the least that a bf16 engine does: rounding the matrix's input."""
        (x,) = inputs
        ours, rounded = packed[layer].multiply(x), layer.forward(x.bfloat16().float())
        shares.append((ours - exact).norm() / (rounded - exact).norm())
        largest.append(x.abs().max())

    hooks = [layer.register_forward_hook(compare) for layer in packed]
    reference = model(ids).logits
    assert max(largest) > 1000, "the massive activations are part of the test"
    assert max(shares) < 0.5
    for hook, (layer, weight) in zip(hooks, packed.items(), strict=True):
        hook.remove()
        layer.forward = weight.multiply
    ours = model(inputs_embeds=packed[model.lm_head].lookup(ids).float()).logits
    torchs = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16)(ids).logits
    errors = [(logits - reference).norm(dim=-1) for logits in (ours, torchs)]
    assert (errors[0] < errors[1] / 5).all()


def test_no_sum_overflows_when_activations_line_up_with_weights(pack):
    torch.manual_seed(0)
    shapes = torch.cat([torch.ones(1, 512), torch.eye(512)[:1], torch.randn(2, 512)])
    sizes = torch.arange(128, 256) / 128  # every bf16 mantissa, so some norm is at its limit
    weight = (sizes[:, None, None] * shapes).flatten(0, 1).bfloat16().float()
    x = torch.cat([shapes, -shapes])
    error = pack(weight).multiply(x) - x @ weight.T
    assert (error.abs() < 3e-4 * x.norm(dim=1)[:, None] * weight.norm(dim=1)).all()


@pytest.mark.parametrize("size", [1e-25, 1, 1e30])
@pytest.mark.parametrize("outlier", [1, 1e3, 1e6])
def test_the_error_is_small_at_any_magnitude_and_beside_an_outlier(pack, size, outlier):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512).bfloat16().double(), torch.randn(8, 512) * size
    x[:, 7] *= outlier
    exact = x.double() @ weight.T
    rounded = x.bfloat16().double() @ weight.T
    assert (pack(weight).multiply(x) - exact).norm() < (rounded - exact).norm() / 3


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_spoils_only_its_own_row_or_column(pack, bad):
    torch.manual_seed(0)
    weight, x = torch.randn(32, 512), torch.randn(4, 512)
    weight[0], x[0] = 0, 0
    expected = pack(weight).multiply(x)
    assert not expected[0].any() and not expected[:, 0].any()
    weight[5, 300], x[2, 9] = bad, bad
    expected[:, 5], expected[2] = math.nan, math.nan
    torch.testing.assert_close(pack(weight).multiply(x), expected, atol=0, rtol=0, equal_nan=True)
