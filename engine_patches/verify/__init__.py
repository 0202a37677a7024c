"""From logits to accepted tokens: Triton on a CUDA device, torch elsewhere.

The kernel imports torch and triton alone, and itself by relative name, so that it also runs from a
bare checkout. Around it, `line_up` makes a step's input and `sampler` applies a request's settings.
"""

import torch
from torch import Tensor

from . import host, host_floors
from .batch import Accepted, Batch, check_vectors, without_padding

__all__ = ["Accepted", "Batch", "find_floors", "verify"]


def verify(
    logits: Tensor, batch: Batch, *, vocab_size: int | None = None, floors: Tensor | None = None
) -> Accepted:
    """Draw one token from each row, and keep each draft for as long as it equals the draws.

    A draw is the argmax of logit / temperature + Gumbel noise, and the noise depends on the seed,
    the position and the token id alone. NaN counts as -inf, and so does a logit below its row's
    floor. Ties go to the lowest id, so a row with nothing to draw gives 0.

    A sequence that does not fit the logits or the width raises ValueError on a CPU. On a GPU, where
    checking would synchronise, it gets a count of 0.
    """
    logits = without_padding(logits, vocab_size)
    check_vectors(len(logits), logits.device, tokens=batch.tokens, floors=floors)
    check_vectors(
        batch.starts.numel(),
        logits.device,
        starts=batch.starts,
        lengths=batch.lengths,
        temperatures=batch.temperatures,
        seeds=batch.seeds,
        positions=batch.positions,
    )
    if batch.width < 1:
        raise ValueError(f"width must be at least 1, not {batch.width}")
    if not len(batch.starts):
        nothing = logits.new_empty(0, dtype=torch.int32)
        return Accepted(nothing, nothing.view(0, batch.width))
    if logits.is_cuda:
        # Imported late: a CPU needs no Triton.
        from . import kernel

        return kernel.verify(logits, batch, floors)
    return host.verify(logits, batch, floors)


def find_floors(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    *,
    vocab_size: int | None = None,
) -> Tensor:
    """For each row, a float32 that the logits kept by top-k, top-p and min-p reach, and no others.

    The rule is SGLang's. With p = softmax(logits / temperature) in descending order, a token stays
    if its rank is under top_k, the mass before it is at most top_p, and p >= min_p * max(p). Ties
    with the last one kept stay too. Greedy rows, and rows with no rule, get -inf and are not read.
    """
    logits = without_padding(logits, vocab_size)
    check_vectors(
        len(logits),
        logits.device,
        temperatures=temperatures,
        top_ks=top_ks,
        top_ps=top_ps,
        min_ps=min_ps,
    )
    if logits.is_cuda:
        from . import kernel

        return kernel.find_floors(logits, temperatures, top_ks, top_ps, min_ps)
    return host_floors.find_floors(logits, temperatures, top_ks, top_ps, min_ps)
