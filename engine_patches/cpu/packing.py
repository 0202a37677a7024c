"""A weight matrix in the order in which the kernels read it (packing.c)."""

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
        # The scales follow the matrix, so one address leads the kernels to both.
        self._memory = _arena.take(weight.nbytes + self.outputs * kernels.scale_bytes(self.inputs))
        self._pack(weight.data.contiguous())
        weight.data = self._memory[: weight.nbytes].view(weight.dtype).view(weight.shape)

    @staticmethod
    def fits(weight: torch.Tensor, kernels: Kernels) -> bool:
        return (
            weight.dim() == 2
            and weight.numel() > 0
            and weight.shape[0] % (2 * kernels.lanes) == 0
            and weight.shape[1] % kernels.input_multiple == 0
        )

    def _pack(self, plain: torch.Tensor) -> None:
        self._kernels.call("pack", plain, self._memory, self.inputs, self.outputs)

    def unpack(self) -> None:
        self.weight.data.copy_(self.lookup(torch.arange(self.outputs)))

    def repack(self) -> None:
        self._pack(self.weight.data.clone())

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """x @ weight.T, in float32."""
        if x.shape[-1] != self.inputs:
            raise ValueError(f"expected {self.inputs} features, got {x.shape[-1]}")
        out = torch.empty(*x.shape[:-1], self.outputs, dtype=torch.float32)
        sizes = (x.numel() // self.inputs, self.inputs, self.outputs)
        self._kernels.call("linear", x.float().contiguous(), self._memory, out, *sizes)
        return out

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """weight[ids], for an embedding that is tied to the output head."""
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < self.outputs:
            raise IndexError(f"a token id lies outside the embedding's {self.outputs} rows")
        out = torch.empty(*ids.shape, self.inputs, dtype=self.weight.dtype)
        sizes = (ids.numel(), self.inputs, self.outputs)
        self._kernels.call("lookup", self._memory, ids.long().contiguous(), out, *sizes)
        return out


class _Arena:
    """Huge pages: with 4 KB ones, a step's one pass over the weights misses the TLB all the way.

    A small model's matrices are smaller than such a page, so they are laid end to end.
    """

    CHUNK = 256 << 20  # bytes; only what is touched is resident

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def take(self, size: int) -> torch.Tensor:
        if size > len(self._free):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            memory = mmap.mmap(-1, max(size, self.CHUNK), flags=flags)
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(memory)
        taken, self._free = self._free[:size], self._free[-(-size // 4096) * 4096 :]
        return torch.frombuffer(taken, dtype=torch.uint8)


_arena = _Arena()
