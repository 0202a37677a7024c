"""A weight matrix in the order in which linear.c reads it."""

import contextlib
import mmap

import torch

from .kernels import Kernels


class PackedWeight:
    """Takes over a parameter's storage, so that the weights are held once.

    The parameter keeps its shape, but until `unpack` its elements are in packed order: only this
    class may read it.
    """

    def __init__(self, weight: torch.Tensor, kernels: Kernels) -> None:
        self.weight, self._kernels = weight, kernels
        self.outputs, self.inputs = weight.shape
        storage = _huge_pages(weight)
        lanes = kernels.lanes
        # Indexed [panel, half, lane, input], which is the plain matrix's order.
        if weight.dtype == torch.bfloat16:
            self._rows = storage.view(-1, self.inputs, lanes, 2).permute(0, 3, 2, 1)
        else:
            self._rows = storage.view(-1, self.inputs, 2, lanes).permute(0, 2, 3, 1)
        self._rows.copy_(weight.data.view(self._rows.shape))
        weight.data = storage

    @staticmethod
    def fits(weight: torch.Tensor, kernels: Kernels) -> bool:
        return weight.dim() == 2 and weight.numel() > 0 and len(weight) % (2 * kernels.lanes) == 0

    def unpack(self) -> None:
        self.weight.data.copy_(self._rows.reshape(self.outputs, self.inputs))

    def repack(self) -> None:
        self._rows.copy_(self.weight.data.clone().view(self._rows.shape))

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """x @ weight.T, in float32."""
        if x.shape[-1] != self.inputs:
            raise ValueError(f"expected {self.inputs} features, got {x.shape[-1]}")
        out = torch.empty(*x.shape[:-1], self.outputs, dtype=torch.float32)
        sizes = (x.numel() // self.inputs, self.inputs, self.outputs)
        self._kernels.call("linear", x.float().contiguous(), self.weight, out, *sizes)
        return out

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """weight[ids], for an embedding that is tied to the output head."""
        lanes = self._kernels.lanes
        return self._rows[ids // (2 * lanes), ids // lanes % 2, ids % lanes]


def _huge_pages(like: torch.Tensor) -> torch.Tensor:
    """With 4 KB pages, a step's one pass over the weights misses the TLB all the way."""
    memory = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)
