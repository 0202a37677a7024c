"""Penalties and `min_tokens` at every row, counting the draft tokens before that row.

SGLang's own penalizers count one token a step, so these are worked out from the answer itself.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from ..verify.layout import Layout, to_device
from .sequence import sequence_of, stop_tokens


def penalize(logits: torch.Tensor, reqs: Sequence[Any], layout: Layout) -> None:
    device = logits.device
    rows: list[int] = []
    owners: list[int] = []  # of those rows, as an index into `answers`
    settings: list[tuple[float, float, float]] = []
    answers: list[array[int]] = []
    drafted: list[tuple[int, int]] = []  # an index into `rows`, and a draft token before it
    for req, draft, start in zip(reqs, layout.drafts, layout.starts, strict=True):
        params = req.sampling_params
        setting = params.frequency_penalty, params.presence_penalty, params.repetition_penalty
        if setting != (0, 0, 1):
            for depth in range(len(draft) + 1):
                drafted += [(len(rows), token) for token in draft[:depth]]
                rows.append(start + depth)
                owners.append(len(answers))
                settings.append(setting)
            answers.append(sequence_of(req).output)
    if not rows:
        return

    counts = torch.zeros(len(answers), logits.shape[1], device=device)
    one = counts.new_ones(())
    if joined := bytearray().join(answers):
        tokens = to_device(torch.frombuffer(joined, dtype=torch.int64), torch.int64, device)
        lengths = to_device([len(answer) for answer in answers], torch.int64, device)
        whose = torch.repeat_interleave(lengths, output_size=len(tokens))
        counts.index_put_((whose, tokens), one, accumulate=True)
    counts = counts[to_device(owners, torch.int64, device)]
    if drafted:
        counts.index_put_(to_device(drafted, torch.int64, device).unbind(1), one, accumulate=True)

    frequency, presence, repetition = to_device(settings, torch.float32, device).T[:, :, None]
    index, seen = to_device(rows, torch.int64, device), counts > 0
    values = logits[index] - (counts * frequency + seen * presence)
    scaled = torch.where(values < 0, values * repetition, values / repetition)
    logits[index] = torch.where(seen, scaled, values).to(logits.dtype)


def forbid_early_stops(logits: torch.Tensor, reqs: Sequence[Any], layout: Layout) -> None:
    cells: list[tuple[int, int]] = []
    for req, length, start in zip(reqs, layout.lengths, layout.starts, strict=True):
        early = min(length, req.sampling_params.min_new_tokens - len(sequence_of(req).output))
        if early > 0:
            stops = [token for token in stop_tokens(req) if 0 <= token < logits.shape[1]]
            cells += [(start + depth, token) for depth in range(early) for token in stops]
    if cells:
        where = to_device(cells, torch.int64, logits.device).unbind(1)
        logits.index_put_(where, logits.new_full((), -torch.inf))
