"""RMS norms in one launch each, as SGLang's are: more launches would lengthen every step."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm(out, x, residual, weight, stride, size, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < size
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * size + columns, inside, 0.0).to(tl.float32)
        tl.store(residual + row * size + columns, values, inside)
    values *= tl.rsqrt(tl.sum(values * values) / size + epsilon)
    values *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * size + columns, values, inside)


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _launch(out, x, None, weight, eps)
    return out


def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    """In place: `residual` becomes the sum, and `x` its norm."""
    _launch(x, x, residual, weight, eps)


def _launch(out: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> None:
    rows, size = x.shape
    if x.stride(1) != 1 or not all(t.is_contiguous() for t in (out, residual) if t is not None):
        raise NotImplementedError("the bundle's norms write only to contiguous tensors")
    block = triton.next_power_of_2(size)
    _norm[rows,](out, x, residual, weight, x.stride(0), size, eps, block, num_warps=8)
