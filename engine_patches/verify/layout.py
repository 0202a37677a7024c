"""Where each sequence's tokens lie among the rows of one forward pass."""

from collections.abc import Sequence
from itertools import accumulate

import torch

Device = torch.device | str


def to_device(values: object, dtype: torch.dtype, device: Device) -> torch.Tensor:
    """A copy that does not wait for the forward pass in flight."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Layout:
    """A sequence has one row for its last token, then one for each draft token.

    With `padded_to`, every sequence gets that many rows; otherwise none is wasted.
    """

    def __init__(
        self, drafts: Sequence[Sequence[int]], device: Device, padded_to: int | None = None
    ) -> None:
        self.drafts, self.device = drafts, device
        self.lengths = [1 + len(draft) for draft in drafts]
        self.spans = [padded_to] * len(drafts) if padded_to else self.lengths
        self.width = max(self.spans)
        self.padded = padded_to is not None
        *self.starts, self.rows = accumulate(self.spans, initial=0)
        self.starts_tensor = to_device(self.starts, torch.int32, device)
        self.spans_tensor = to_device(self.spans, torch.int64, device)
        # For each row, its sequence and its place in it.
        self.owners = torch.repeat_interleave(self.spans_tensor, output_size=self.rows)
        self.depths = torch.arange(self.rows, device=device) - self.starts_tensor[self.owners]

    def tokens(self, last_tokens: Sequence[int]) -> torch.Tensor:
        flat: list[int] = []
        for last, draft, span in zip(last_tokens, self.drafts, self.spans, strict=True):
            flat += (last, *draft, *[0] * (span - 1 - len(draft)))
        return to_device(flat, torch.int64, self.device)

    def grid(self) -> torch.Tensor:
        """[sequence, width] -> row. Past a sequence's end its last row repeats."""
        depths = torch.arange(self.width, device=self.device)
        return self.starts_tensor[:, None] + torch.minimum(depths, self.spans_tensor[:, None] - 1)

    def causal_mask(self, cached: torch.Tensor) -> torch.Tensor:
        """For GPU attention: each sequence's [width, cached + width] mask, flat, one after another.

        `cached` is on the host.
        """
        width = self.width
        columns = cached + width
        ends = (columns * width).cumsum(0)
        row, column = torch.triu_indices(width, width, offset=1)
        hidden = (ends - columns * width + cached)[:, None] + row * columns[:, None] + column
        mask = torch.ones(int(ends[-1]), dtype=torch.bool, device=self.device)
        return mask.index_fill_(0, to_device(hidden.flatten(), torch.int64, self.device), False)
