"""The mask that AMD's attention back ends read."""

import torch


def test_each_row_sees_the_cached_tokens_and_the_rows_up_to_itself():
    from spectre.engine_patches.sglang_plugin.chain import causal_mask

    cached, width = [5, 1, 12], 3
    expected = [torch.ones(width, n + width, dtype=torch.bool).tril(n).flatten() for n in cached]
    mask = causal_mask(torch.tensor(cached), width, torch.device("cpu"))
    assert torch.equal(mask, torch.cat(expected))
