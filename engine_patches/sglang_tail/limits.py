"""How many tokens go into one pass. Ranks have to agree, so none of these is found by timing."""

from typing import Any, NamedTuple

CPU_FREE_ROWS = 4
CPU_UNREAD = 8
CPU_CHUNK = 256  # native requests wait for it, and a CPU gains nothing from more
# A tensor core's tile has this many rows, so fewer cost a GPU's matrix products the same.
GPU_FREE_ROWS = 16


class Limits(NamedTuple):
    rows: int  # of a draft pass
    free_rows: int  # a pass this narrow is bound by reading the weights
    unread: int  # more unread tokens than this are a prompt
    chunk: int  # prompt tokens in one pass


def limits_of(scheduler: Any, graph_rows: int | None) -> Limits:
    """`graph_rows` is the batch size of the largest decode graph, where there are any."""
    slots = scheduler.req_to_token_pool.size  # attention's buffers hold no more
    rows = min(slots, graph_rows or slots)
    chunk = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
    if scheduler.device == "cpu":
        return Limits(rows, min(rows, CPU_FREE_ROWS), min(rows, CPU_UNREAD), min(chunk, CPU_CHUNK))
    free_rows = min(rows, GPU_FREE_ROWS)
    return Limits(rows, free_rows, free_rows, chunk)
