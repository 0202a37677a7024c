"""What verification takes and gives."""

from typing import NamedTuple

import torch
from torch import Tensor

LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INTEGER_VECTORS = ("tokens", "starts", "lengths", "seeds", "positions", "top_ks")


class Batch(NamedTuple):
    """B sequences laid over the R rows of the logits, with every tensor on the logits' device.

    Rows between one sequence's end and the next one's start are padding, and may hold anything.
    """

    tokens: Tensor  # int64 [R]: each row's input: the last committed token, then the draft
    starts: Tensor  # int32 [B]: each sequence's first row, ascending
    lengths: Tensor  # int32 [B]: rows in use, up to width; with 0, nothing is committed
    temperatures: Tensor  # float32 [B]: 0 is greedy
    seeds: Tensor  # int64 [B]
    positions: Tensor  # int64 [B]: position of the token that the first row samples
    width: int  # an upper bound of lengths, known to the host


class Accepted(NamedTuple):
    counts: Tensor  # int32 [B]: accepted draft tokens + 1
    tokens: Tensor  # int32 [B, width]: the committed tokens, then zeros


def without_padding(logits: Tensor, vocab_size: int | None) -> Tensor:
    """Check the logits, and return a view of their first vocab_size columns."""
    if logits.dim() != 2 or logits.dtype not in LOGIT_DTYPES:
        raise ValueError(
            "logits must be [rows, vocabulary] in bfloat16, float16 or float32, "
            f"not {list(logits.shape)} in {logits.dtype}"
        )
    columns = logits.shape[1]
    vocab_size = columns if vocab_size is None else vocab_size
    if not 1 <= vocab_size <= columns:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have {columns} columns")
    logits = logits[:, :vocab_size]
    return logits if logits.stride(1) == 1 else logits.contiguous()


def check_vectors(length: int, device: torch.device, **vectors: Tensor | None) -> None:
    """Check what the host can see. Looking at values would synchronise with a GPU."""
    for name, vector in vectors.items():
        if vector is None:
            continue
        if name in INTEGER_VECTORS and vector.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be int32 or int64, not {vector.dtype}")
        if vector.shape != (length,) or vector.device != device:
            raise ValueError(
                f"{name} must have shape [{length}] on {device}, "
                f"not {list(vector.shape)} on {vector.device}"
            )
