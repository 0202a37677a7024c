"""The widths that a step can have, and how many requests each of them takes."""

from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.environ import envs
from sglang.srt.runtime_context import (
    attention_backends,
    get_device,
    get_disagg,
    get_exec,
    get_memory,
    get_parallel,
    get_spec,
    max_speculative_num_draft_tokens,
)

from ..target.widths import NARROW_WIDTHS, ROW_BUDGET, STACKED_WIDTHS

GRAPH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256)


def verifies() -> bool:
    """False on a prefill server, which keeps no memory for decode steps."""
    return bool(get_disagg().disaggregation_mode != "prefill")


def any_width() -> bool:
    """The CPU platform has no graphs, and its attention takes any length for any sequence."""
    return bool(get_device().device == "cpu")


def in_lockstep() -> bool:
    """Under DP attention, groups with batches of their own take each step together."""
    return bool(get_parallel().attn_dp_enabled)


def stock_decode() -> bool:
    """Whether DECODE steps may come between verify steps.

    ReplaySSM and HiSparse keep state that only one of the two modes brings up to date.
    """
    mamba = get_exec().mamba
    replays = mamba.enable_linear_replayssm or mamba.enable_linear_replayssm_spec
    return not (replays or get_memory().enable_hisparse)


def local_length() -> int:
    """How many tokens the engine's own drafter drafts for each step; 0 if there is none."""
    spec = get_spec()
    return 0 if spec.speculative_algorithm == "SPECTRE" else int(spec.speculative_num_steps)


def narrowest() -> int:
    """The width of a step without a gateway's drafts, which runs on SGLang's own graphs."""
    return 1 + local_length()


def verify_widths(model_config: Any) -> tuple[int, ...]:
    widest: int = max_speculative_num_draft_tokens()
    if local_length():
        between = range(narrowest() + 1, widest)
        kept = (width for width in between if any_width() or width == STACKED_WIDTHS[0])
        return tuple(sorted({narrowest(), *kept, widest}))
    if not stock_decode():
        return (widest,)
    if mambaish_config(model_config) is not None:
        return (1, widest)  # the states of a draft's tokens are laid out for one width
    if any_width():
        return tuple(range(1, widest + 1))
    return (1, *(width for width in NARROW_WIDTHS if width < widest), widest)


def verify_backend() -> str:
    """The name of the attention back end that runs steps with drafts."""
    prefill, decode = attention_backends()
    return str(decode if get_spec().speculative_attention_mode == "decode" else prefill)


def batch_limits(model_config: Any, state_slots: int | None = None) -> dict[int, int]:
    """For each width with drafts, its largest batch.

    `state_slots`: how many requests have room for the recurrent states of a draft.
    """
    rows = ROW_BUDGET
    if get_exec().moe.moe_a2a_backend == "deepep":
        per_rank = envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get()
        rows = min(rows, per_rank * get_parallel().attn_tp_size)
    requests = state_slots or rows
    if verify_backend() == "flashinfer" and not _is_mla(model_config):
        requests = min(requests, _flashinfer_requests(model_config, rows))
    return {
        width: max(1, min(rows // width, requests))
        for width in verify_widths(model_config)
        if width > narrowest()
    }


def graph_sizes(batch_limit: int) -> list[int]:
    """The batch sizes to capture for one width. They end where stock's do, at the latest."""
    graph = get_exec().graph
    largest = min(batch_limit, max(graph.cuda_graph_config.decode.bs))
    sizes = range(1, largest) if graph.disable_cuda_graph_padding else GRAPH_SIZES
    return [*(size for size in sizes if size < largest), largest]


def _is_mla(model_config: Any) -> bool:
    return bool(model_config.attention_arch.name == "MLA")


def _flashinfer_requests(model_config: Any, rows: int) -> int:
    """The largest batch whose partial results fit FlashInfer's workspace under a graph.

    Its plan takes one tile of queries for each request, and those that the rows fill.
    """
    ranks = get_parallel().attn_tp_size
    kv_heads = model_config.get_num_kv_heads(ranks)
    group = model_config.num_attention_heads // ranks // kv_heads
    tile = 128 if model_config.head_dim < 256 else 64
    tile_bytes = kv_heads * tile * (model_config.head_dim + 1) * 4
    return int(envs.SGLANG_FLASHINFER_WORKSPACE_SIZE.get() // tile_bytes - rows * group // tile - 1)
