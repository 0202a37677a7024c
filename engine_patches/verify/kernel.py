"""Launching the Triton kernels. Nothing here reads a device's memory, so a CUDA graph holds it.

Call `verify` once before capturing: the first call for a dtype compiles the kernels.

Tensor-parallel ranks each verify the gathered logits, and exchange no results. On cards of one kind
they agree, because the kernels use no atomics and no generator state, and add in a fixed order.
"""

import functools

import torch
from torch import Tensor

from . import kernel_floors, kernel_sample, kernel_shortlist, kernel_walk
from .batch import Accepted, Batch

# Bytes of logits for each program. Scoring costs the same in all, so a large split does the least
# work for each byte, and a small one spreads a small batch over the card.
SPLIT_BYTES = (8 * 1024, 32 * 1024, 64 * 1024)
# A larger split is used once it gives each multiprocessor this many programs.
PROGRAMS_TO_FILL = 4
LOAD_BYTES = 16


def verify(logits: Tensor, batch: Batch, floors: Tensor | None = None) -> Accepted:
    _compile_all(logits.device, logits.dtype, _run(logits))
    return launch(logits, batch, floors, _split_bytes(logits))


def launch(logits: Tensor, batch: Batch, floors: Tensor | None, split_bytes: int) -> Accepted:
    """Two launches. The result does not depend on split_bytes."""
    (rows, vocab_size), sequences, width = logits.shape, len(batch.starts), batch.width
    run = _run(logits)
    split = split_bytes // logits.element_size()
    splits = -(-vocab_size // split)
    starts, lengths = batch.starts.contiguous(), batch.lengths.contiguous()
    split_scores = logits.new_empty((sequences, width, splits), dtype=torch.float64)
    split_tokens = logits.new_empty((sequences, width, splits), dtype=torch.int32)
    counts = logits.new_empty(sequences, dtype=torch.int32)
    committed = logits.new_empty((sequences, width), dtype=torch.int32)
    with torch.cuda.device(logits.get_device()):
        kernel_sample.sample_splits[(split_scores.numel(),)](
            logits,
            None if floors is None else floors.contiguous(),
            starts,
            lengths,
            batch.temperatures.contiguous(),
            batch.seeds.contiguous(),
            batch.positions.contiguous(),
            split_scores,
            split_tokens,
            rows,
            logits.stride(0) // run,
            vocab_size,
            width,
            SPLIT=split,
            RUN=run,
            num_warps=kernel_sample.WARPS,
        )
        kernel_walk.walk_drafts[(sequences,)](
            split_scores,
            split_tokens,
            batch.tokens.contiguous(),
            starts,
            lengths,
            counts,
            committed,
            rows,
            width,
            splits,
            num_warps=kernel_walk.WARPS,
        )
    return Accepted(counts, committed)


def find_floors(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, min_ps: Tensor
) -> Tensor:
    """Two launches. A row's floor does not depend on the other rows."""
    rows, vocab_size = logits.shape
    rules = [vector.contiguous() for vector in (temperatures, top_ks, top_ps, min_ps)]
    parts = kernel_shortlist.PARTS
    listed = kernel_shortlist.DEPTH.value * kernel_shortlist.COLUMNS.value
    shortlists = logits.new_empty((rows, listed), dtype=torch.float32)
    summaries = logits.new_empty((rows, parts, 3), dtype=torch.float32)
    floors = logits.new_empty(rows, dtype=torch.float32)
    with torch.cuda.device(logits.get_device()):
        kernel_shortlist.shortlist_columns[(rows * parts,)](
            logits,
            *rules,
            shortlists,
            summaries,
            logits.stride(0),
            vocab_size,
            num_warps=kernel_shortlist.WARPS,
        )
        kernel_floors.bisect_floors[(rows,)](
            logits,
            *rules,
            shortlists,
            summaries,
            floors,
            logits.stride(0),
            vocab_size,
            num_warps=kernel_floors.WARPS,
            maxnreg=kernel_floors.REGISTERS,
        )
    return floors


@functools.cache
def _compile_all(device: torch.device, dtype: torch.dtype, run: int) -> None:
    """Pay for every variant at the first call, not with a stall when a batch first needs one.

    With no rows, Triton compiles and loads a kernel and launches nothing.
    """
    logits = torch.empty((0, LOAD_BYTES + (run == 1)), dtype=dtype, device=device)
    ints, longs, floats = (
        logits.new_empty(0, dtype=each) for each in (torch.int32, torch.int64, torch.float32)
    )
    batch = Batch(longs, ints, ints, floats, longs, longs, width=1)
    for floors in (None, find_floors(logits, floats, ints, floats, floats)):
        for split_bytes in SPLIT_BYTES:
            launch(logits, batch, floors, split_bytes)


def _run(logits: Tensor) -> int:
    run = LOAD_BYTES // logits.element_size()
    return 1 if logits.data_ptr() % LOAD_BYTES or logits.stride(0) % run else run


def _split_bytes(logits: Tensor) -> int:
    programs = PROGRAMS_TO_FILL * _multiprocessors(logits.device)
    largest = logits.numel() * logits.element_size() // programs
    return max((size for size in SPLIT_BYTES if size <= largest), default=SPLIT_BYTES[0])


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    """1 under Triton's interpreter."""
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
