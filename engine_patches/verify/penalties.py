"""The frequency, presence and repetition penalties, with the answers' token counts on the device.

A row counts the draft tokens before it too. Only the logits of tokens that an answer or its draft
holds are read or written, so the cost does not grow with the vocabulary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..target.drafts import Ints
from .batch import Accepted
from .layout import Layout
from .line_up import Chains
from .transfer import Device, HostCopy, to_device


class Penalized(NamedTuple):
    """The sequences of a batch that have a penalty."""

    sequences: Tensor  # int64 [P]: their places in the batch
    entries: Tensor  # int64 [P]: their rows of the counts
    host_entries: Ints
    settings: Tensor  # float32 [3, P]: frequency, presence, repetition


class TokenCounts:
    """One entry for each running request that has a penalty."""

    def __init__(self, vocab_size: int, device: Device) -> None:
        self._device = device
        self._free: list[int] = []
        self._counts = torch.zeros((0, vocab_size), dtype=torch.int32, device=device)
        # The first `_sizes` of an entry's `_seen` hold every token that it counts. Any other id may
        # stand there too, and any may stand twice: it is then given the same logit twice.
        self._seen = torch.zeros((0, 1), dtype=torch.int64, device=device)
        self._sizes = torch.zeros(0, dtype=torch.int64, device=device)
        # The host bounds a size by all that it has ever added, less what it has learnt was not new.
        self._added = np.zeros(0, np.int64)
        self._not_new = np.zeros(0, np.int64)
        self._reading: tuple[Ints, Ints, HostCopy] | None = None

    def allocate(self, output: Sequence[int]) -> int:
        """An entry that counts these tokens."""
        if not self._free:
            self._add_entries()
        entry = self._free.pop()
        tokens, counts = np.unique(np.array(output, np.int64), return_counts=True)
        self._widen(len(tokens))
        self._not_new[entry] = self._added[entry]
        self._added[entry] += len(tokens)
        ids = to_device(tokens, self._device)
        self._counts[entry].zero_().scatter_(0, ids, to_device(counts, self._device).int())
        self._seen[entry, : len(tokens)] = ids
        self._sizes[entry].fill_(len(tokens))
        return entry

    def release(self, entry: int) -> None:
        self._free.append(entry)

    def penalize(self, logits: Tensor, batch: Penalized, layout: Layout, chains: Chains) -> None:
        drafts = chains.tokens[batch.sequences, 1:]
        seen = self._seen[:, : max(1, self._bound(batch.host_entries))][batch.entries]
        ids = torch.cat((seen, drafts), 1)[:, None, :]
        # [P, width, ids]: the answer's counts, plus those of the draft tokens before each row.
        # Past a sequence's length nothing is added, since rows may repeat there.
        depths = torch.arange(1, layout.width, device=logits.device)
        drafts = drafts.masked_fill(depths >= chains.lengths[batch.sequences, None], -1)
        answered = self._counts[batch.entries[:, None, None], ids]
        counts = torch.cat((answered, drafts[:, :, None] == ids), 1).cumsum(1, dtype=torch.int32)

        frequency, presence, repetition = batch.settings[:, :, None, None]
        rows, present = layout.grid()[batch.sequences][:, :, None], counts > 0
        # Subtract, then scale: SGLang's order with the overlap scheduler. Without it, that varies.
        values = logits[rows, ids] - (counts * frequency + present * presence)
        scaled = torch.where(values < 0, values * repetition, values / repetition)
        logits[rows, ids] = torch.where(present, scaled, values).to(logits.dtype)

    def add(self, batch: Penalized, accepted: Accepted) -> None:
        """Counts the tokens that a step committed."""
        width, entries = accepted.tokens.shape[1], batch.entries[:, None]
        self._added[batch.host_entries] += width
        self._widen(self._bound(batch.host_entries) + 1)
        tokens = accepted.tokens[batch.sequences].long()
        kept = torch.arange(width, device=tokens.device) < accepted.counts[batch.sequences, None]
        new = kept & (self._counts[entries, tokens] == 0)
        ends = self._sizes[entries] + new.cumsum(1)
        # The tokens that are not new go to the last column, which is never needed.
        self._seen[entries, torch.where(new, ends - 1, self._seen.shape[1] - 1)] = tokens
        sizes = ends[:, -1].contiguous()
        self._sizes[batch.entries] = sizes
        cells = (entries * self._counts.shape[1] + tokens).flatten()
        self._counts.view(-1).index_add_(0, cells, kept.flatten().int())
        if self._reading is None:
            self._reading = batch.host_entries, self._added[batch.host_entries], HostCopy(sizes)

    def _bound(self, entries: Ints) -> int:
        """No size of these entries is larger. It never waits for the device."""
        if self._reading and self._reading[2].arrived():
            read, added, sizes = self._reading
            self._not_new[read] = np.maximum(self._not_new[read], added - sizes.wait())
            self._reading = None
        return int((self._added[entries] - self._not_new[entries]).max())

    def _widen(self, columns: int) -> None:
        if columns > self._seen.shape[1]:
            self._seen = torch.nn.functional.pad(self._seen, (0, columns))

    def _add_entries(self) -> None:
        have = len(self._counts)
        more = max(8, have // 2)
        self._counts = torch.nn.functional.pad(self._counts, (0, 0, 0, more))
        self._seen = torch.nn.functional.pad(self._seen, (0, 0, 0, more))
        self._sizes = torch.nn.functional.pad(self._sizes, (0, more))
        self._added = np.pad(self._added, (0, more))
        self._not_new = np.pad(self._not_new, (0, more))
        self._free += range(have, have + more)
