"""From one step's logits to its committed tokens, under each sequence's settings.

Nothing here reads the device, and no operation is made for each sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import Accepted, Batch, find_floors, verify
from .layout import Layout
from .line_up import Chains
from .penalties import TokenCounts
from .settings import BatchSettings


class Sampler(NamedTuple):
    """One step of one batch."""

    settings: BatchSettings
    counts: TokenCounts
    layout: Layout
    positions: Tensor  # int64 [B]: the answers' lengths

    def adjust(self, logits: Tensor, chains: Chains) -> None:
        """Applies the penalties, `min_tokens` and the logit bias, in place."""
        settings, grid = self.settings, self.layout.grid()
        if settings.penalized:
            self.counts.penalize(logits, settings.penalized, self.layout, chains)
        if settings.min_tokens:
            sequences, tokens, least = settings.min_tokens
            rows = grid[sequences]
            early = self.positions[sequences, None] + self.layout.depths[rows] < least
            logits[rows, tokens] = logits[rows, tokens].masked_fill_(early, -torch.inf)
        if settings.logit_bias:
            sequences, tokens, bias = settings.logit_bias
            rows = grid[sequences]
            logits[rows, tokens] = (logits[rows, tokens] + bias).to(logits.dtype)

    def draw(self, logits: Tensor, chains: Chains) -> Accepted:
        settings, layout = self.settings, self.layout
        batch = Batch(
            tokens=layout.flatten(chains.tokens),
            starts=layout.starts_tensor,
            lengths=chains.lengths,
            temperatures=settings.temperatures,
            seeds=settings.seeds,
            positions=self.positions,
            width=layout.width,
        )
        accepted = verify(logits, batch, floors=self._floors(logits, chains.lengths))
        if settings.penalized:
            self.counts.add(settings.penalized, accepted)
        return accepted

    def _floors(self, logits: Tensor, lengths: Tensor) -> Tensor | None:
        """The lowest logit of each row that top-k, top-p and min-p let be drawn."""
        filters, layout = self.settings.filters, self.layout
        if filters is None:
            return None
        if layout.width == 1:
            return find_floors(logits, *filters)
        temperatures, *limits = (column[layout.owners] for column in filters)
        padding = layout.depths >= lengths[layout.owners]
        return find_floors(logits, temperatures.masked_fill_(padding, 0), *limits)
