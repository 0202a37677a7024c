"""What is worked out for each row of a step."""

from types import SimpleNamespace

import torch

from spectre.engine_patches.sglang_plugin.penalties import penalize
from spectre.engine_patches.sglang_plugin.sequence import sequence_of
from spectre.engine_patches.verify.layout import Layout
from tests.speculation.world import Req


def test_the_gpu_attention_mask_is_causal_for_each_sequence():
    cached, width = [3, 0, 7], 4
    mask = Layout([(1,), (), (1, 2, 3)], "cpu", width).causal_mask(torch.tensor(cached))
    expected = [torch.ones(width, n + width, dtype=torch.bool).tril(n).flatten() for n in cached]
    assert torch.equal(mask, torch.cat(expected))


def test_all_three_penalties_count_the_draft_and_scale_last():
    plain, penalized = Req("a", 9), Req("b", 9)
    for req, values in ((plain, (0, 0, 1)), (penalized, (0.5, 0.25, 2))):
        names = "frequency_penalty", "presence_penalty", "repetition_penalty"
        req.sampling_params = SimpleNamespace(**dict(zip(names, values, strict=True)))
        sequence_of(req).output.append(0)
    logits = torch.ones(5, 3)
    penalize(logits, [plain, penalized], Layout([(1,), (0, 1)], "cpu"))
    once, twice = (1 - 0.75) / 2, (1 - 1.25) * 2
    assert logits.tolist() == [[1, 1, 1], [1, 1, 1], [once, 1, 1], [twice, 1, 1], [twice, once, 1]]
