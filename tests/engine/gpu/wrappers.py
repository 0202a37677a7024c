"""FlashInfer's paged attention in torch. As there, only `begin_forward` can turn a window on."""

import torch
from torch.nn.functional import scaled_dot_product_attention


class Prefill:
    is_cuda_graph_enabled = False

    def __init__(self, *_, **__):
        pass

    def begin_forward(self, query_starts, starts, slots, *_, window_left=-1, **options):
        assert options.get("custom_mask") is None
        assert len(slots) >= starts[-1]
        self._query_counts = query_starts.diff().tolist()
        self._slots = slots[: starts[-1]].long().split(starts.diff().tolist())
        self._windowed = window_left >= 0

    def forward(self, queries, cache, *, sm_scale, window_left=-1, **_):
        outputs = []
        for query, slots in zip(queries.split(self._query_counts), self._slots, strict=True):
            before = len(slots) - len(query)
            visible = torch.ones(len(query), len(slots), dtype=torch.bool).tril(before)
            if self._windowed:
                visible = visible.triu(before - window_left)
            q, k, v = (x.transpose(0, 1) for x in (query, cache[0][slots], cache[1][slots]))
            out = scaled_dot_product_attention(q, k, v, visible, scale=sm_scale, enable_gqa=True)
            outputs.append(out.transpose(0, 1))
        return torch.cat(outputs)


class Decode(Prefill):
    def begin_forward(self, starts, slots, *_, **__):
        super().begin_forward(torch.arange(len(starts)), starts, slots)
