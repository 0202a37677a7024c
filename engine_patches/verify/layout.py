"""Where each sequence's tokens lie among the rows of one forward pass."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .transfer import Device, to_device


class Layout:
    """A sequence has one row for its last token, then its span's other rows for its draft."""

    def __init__(self, spans: NDArray[np.int64], device: Device, padded: bool = False) -> None:
        self.device = device
        self.padded = padded  # all spans are equal, and may be longer than the drafts need
        self.width = int(spans.max())
        self.rows = int(spans.sum())
        starts = spans.cumsum() - spans
        owners = np.arange(len(spans)).repeat(spans)
        grid = starts[:, None] + np.minimum(np.arange(self.width), spans[:, None] - 1)
        self.starts_tensor = to_device(starts.astype(np.int32), device)
        self.spans_tensor = to_device(spans, device)
        # For each row, its sequence and its place in it.
        self.owners = to_device(owners, device)
        self.depths = to_device(np.arange(self.rows) - starts[owners], device)
        self._grid = to_device(grid, device)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def padded_to(width: int, sequences: int, device: Device) -> "Layout":
        return Layout(np.full(sequences, width), device, padded=True)

    def grid(self) -> Tensor:
        """[sequence, width] -> row. Past a sequence's span its last row repeats."""
        return self._grid

    def flatten(self, values: Tensor) -> Tensor:
        """[sequence, width] -> [row]."""
        return values.flatten() if self.padded else values[self.owners, self.depths]

    @functools.cached_property
    def full_lengths(self) -> Tensor:
        """The spans, in the type that the kernel is compiled for."""
        return self.spans_tensor.to(torch.int32)
