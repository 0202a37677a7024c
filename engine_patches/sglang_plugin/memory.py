"""The memory that steps with drafts need, which comes out of the KV pool."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import (
    attention_backends,
    get_exec,
    get_parallel,
    get_schedule,
    get_spec,
)
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.common import require_mlp_tp_gather

from . import widths

logger = logging.getLogger(__name__)

MIB = 1 << 20
# SGLang's own allowances: activations for a row of the largest graph, and the driver's for a graph.
ROW_BYTES = 2 * MIB
GRAPH_BYTES = 8 * MIB
BACKEND_BYTES = 96 * MIB  # a back end's buffers that do not grow with the context
PLAN_BYTES = 8 * MIB  # FlashInfer's, for each graph and kind of layer
# Of the KV pool, the most that the recurrent states of drafts may take.
STATE_SHARE = 1 / 3


def graph_rows(model_config: Any, slots: int | None) -> int:
    """The rows of the largest graph with drafts."""
    limits = widths.batch_limits(model_config, slots)
    return max(width * widths.graph_sizes(limit)[-1] for width, limit in limits.items())


def _graph_bytes(configurator: Any, slots: int | None) -> int:
    """What the graphs with drafts and their back ends take beyond stock's."""
    model_config, window = configurator.model_config, configurator.sliding_window_size
    decode = get_exec().graph.cuda_graph_config.decode
    if decode.backend == Backend.DISABLED or not current_platform.capabilities.graph_capture:
        return 0
    running = min(max(decode.bs), _running_requests(configurator))
    stock_rows = running * widths.narrowest()
    more_rows = max(0, graph_rows(model_config, slots) - stock_rows)
    if require_mlp_tp_gather():  # under DP attention, a rank also holds the other groups' rows
        theirs = graph_rows(model_config, min(running, slots or running)) - stock_rows
        more_rows += (configurator.attn_dp_size - 1) * max(0, theirs)
    total: int = more_rows * (ROW_BYTES + 4 * model_config.vocab_size)  # logits are float32
    backends, models = list({widths.verify_backend(), attention_backends()[1]}), 1
    if widths.local_length():  # the local drafter reads the same rows
        backends.append(get_spec().speculative_draft_attention_backend or widths.verify_backend())
        models = 2
    for width, limit in widths.batch_limits(model_config, slots).items():
        sizes = widths.graph_sizes(limit)
        total += models * len(sizes) * GRAPH_BYTES
        for name in backends:
            total += _backend_bytes(name, model_config, window, width, sizes)
    return total


def _backend_bytes(
    name: str, model_config: Any, window: int | None, width: int, sizes: list[int]
) -> int:
    requests, rows, context = sizes[-1], sizes[-1] * width, model_config.context_len
    if name == "triton":  # for each row: int64 indices, a mask, and one split of the output
        heads = model_config.num_attention_heads // get_parallel().attn_tp_size
        head_size = getattr(model_config, "kv_lora_rank", None) or model_config.v_head_dim
        size = rows * (9 * context + 8 * (window or 0) + 8 * heads * head_size)
    elif name == "flashinfer":  # for each row: int32 indices for each kind of layer, and a mask
        kinds = 2 if window else 1
        size = rows * context * (4 * kinds + 1) + PLAN_BYTES * kinds * len(sizes)
    elif name in ("aiter", "dsa", "nsa", "wave"):
        size = rows * context * 5
    elif name.endswith("_mla"):  # they also keep the int32 indices of FlashInfer's MLA back end
        size = requests * context * 4
    else:  # int32 page tables, for each mode and kind of layer
        tables = 7 if window else 4
        size = requests * (context // get_schedule().page_size + 1) * 4 * tables
    return int(size) + BACKEND_BYTES


def _running_requests(configurator: Any) -> int:
    """The most that the flags and the pool of recurrent states allow one attention group."""
    schedule = get_schedule()
    limit: int = max(1, (schedule.max_running_requests or sys.maxsize) // configurator.attn_dp_size)
    if configurator.mambaish_config is not None:
        limit = min(limit, schedule.max_mamba_cache_size // configurator._calculate_mamba_ratio())
    return limit


def state_slots(runner: Any) -> int | None:
    """How many requests have room for the recurrent states of a draft; None without such state."""
    laid_out_by_sglang = widths.local_length() or not widths.stock_decode()
    if mambaish_config(runner.model_config) is None or laid_out_by_sglang or not widths.verifies():
        return None
    states = runner.req_to_token_pool.mamba_pool.mamba_cache.intermediate_ssm
    return int(states.shape[1]) - 1  # [layers, requests and one for padding, width, ...]


def kv_bytes_beside_a_drafter(profile: Callable[..., int], configurator: Any, *args: Any) -> int:
    """Only the wide steps' graphs are ours to pay for."""
    ours = 0 if configurator.post_capture_kv_active else _graph_bytes(configurator, None)
    return _left(profile(configurator, *args), ours)


def _left(available: int, ours: int) -> int:
    if ours >= available:
        raise ValueError(
            f"SPECTRE needs {ours / MIB:.0f} MiB of the {available / MIB:.0f} MiB that are left"
            " for the KV pool. Lower --context-length or --cuda-graph-max-bs-decode, or raise"
            " --mem-fraction-static."
        )
    if ours:
        logger.info("SPECTRE takes %.2f GB from the KV pool", ours / MIB / 1024)
    return available - ours


class Reserve:
    """Sizes the pools as stock would, then takes our part from the KV pool alone.

    SGLang would give every running request the states of a draft, and so run far fewer. Its
    kernels index those states by place in the batch, so fewer of them only limit a step's batch.
    """

    def __init__(self) -> None:
        self._slots = 0  # for recurrent states

    def kv_bytes(self, profile: Callable[..., int], configurator: Any, *args: Any) -> int:
        algorithm = configurator.spec_algorithm
        configurator.spec_algorithm = SpeculativeAlgorithm.NONE
        try:
            available = profile(configurator, *args)
        finally:
            configurator.spec_algorithm = algorithm
        ours = self._state_bytes(configurator, available)
        if not configurator.post_capture_kv_active:  # which measures what the graphs have left
            ours += _graph_bytes(configurator, self._slots or None)
        return _left(available, ours)

    def make_state_pool(self, init: Callable[..., None], pool: Any, **options: Any) -> None:
        options["mamba_spec_state_size"] = min(options["mamba_spec_state_size"], self._slots)
        init(pool, **options)

    def _state_bytes(self, configurator: Any, available: int) -> int:
        if configurator.mambaish_config is None or not widths.verifies():
            return 0
        width = get_spec().speculative_num_draft_tokens
        each = width * configurator.mambaish_config.mamba2_cache_params.mamba_cache_per_req
        slots = min(
            _running_requests(configurator),
            widths.batch_limits(configurator.model_config)[width],
            int(STATE_SHARE * available) // each - 1,
        )
        self._slots = max(1, slots)
        return int((self._slots + 1) * each)
