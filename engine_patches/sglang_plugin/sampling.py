"""From one step's logits to its committed tokens, under every sampling setting that SGLang has.

The settings apply in SGLang's order: penalties, grammar, bias, custom processors, then temperature
with top-k, top-p and min-p.
"""

from typing import Any

import torch
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.layers.sampler import apply_custom_logit_processor

from .. import verify
from ..verify.layout import Layout, to_device
from .grammar import GrammarMasks
from .penalties import forbid_early_stops, penalize
from .sequence import sequence_of, temperature_of


def choose(
    batch: Any, output: Any, layout: Layout, tokens: torch.Tensor, grammars: GrammarMasks | None
) -> verify.Accepted:
    """`output` is SGLang's logits output; it gains the logprobs that were asked for."""
    logits, info, reqs = output.next_token_logits, batch.sampling_info, batch.reqs
    penalize(logits, reqs, layout)
    forbid_early_stops(logits, reqs, layout)
    if grammars:
        grammars.apply(logits, layout)
    if info.logit_bias is not None:
        logits += info.logit_bias[layout.owners]
    if info.has_custom_logit_processor:  # those requests have no drafts, so one row each
        first_rows = logits[layout.starts_tensor]
        apply_custom_logit_processor(first_rows, info)
        logits[layout.starts_tensor] = first_rows

    settings = [req.sampling_params for req in reqs]
    sequences = [sequence_of(req) for req in reqs]
    temperatures = [temperature_of(params) for params in settings]
    step = verify.Batch(
        tokens=tokens,
        starts=layout.starts_tensor,
        lengths=to_device(layout.lengths, torch.int32, layout.device),
        temperatures=to_device(temperatures, torch.float32, layout.device),
        seeds=to_device([s.seed for s in sequences], torch.int64, layout.device),
        positions=to_device([len(s.output) for s in sequences], torch.int64, layout.device),
        width=layout.width,
    )
    accepted = verify.verify(logits, step, floors=_floors(logits, settings, layout))

    if batch.return_logprob:
        output.next_token_logits = logits[layout.grid().flatten()]
        compute_spec_logprobs(batch, output, accepted.tokens.flatten(), chain_stride=layout.width)
    return accepted


def _floors(logits: torch.Tensor, settings: list[Any], layout: Layout) -> torch.Tensor | None:
    """The lowest logit that may be drawn, for the rows that top-k, top-p or min-p restrict."""
    rows: list[int] = []
    limits = []
    for params, start, length in zip(settings, layout.starts, layout.lengths, strict=True):
        cuts = params.top_k < logits.shape[1] or params.top_p < 1 or params.min_p > 0
        if cuts and params.top_k > 1:
            rows += range(start, start + length)
            limits += [params] * length
    if not rows:
        return None
    device, top_ks = layout.device, [min(params.top_k, 1 << 30) for params in limits]
    index = to_device(rows, torch.int64, device)
    floors = torch.full((layout.rows,), -torch.inf, device=device)
    floors[index] = verify.find_floors(
        logits if len(rows) == layout.rows else logits[index],
        to_device([params.temperature for params in limits], torch.float32, device),
        to_device(top_ks, torch.int32, device),
        to_device([params.top_p for params in limits], torch.float32, device),
        to_device([params.min_p for params in limits], torch.float32, device),
    )
    return floors
