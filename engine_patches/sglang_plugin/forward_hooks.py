"""Every place where the forward pass attaches to SGLang."""

import functools
from collections.abc import Callable
from typing import Any

from ..sglang_patching import around

_RUNNER = "model_executor.model_runner:ModelRunner"
_BATCH = "model_executor.forward_batch_info:ForwardBatch"
_CONFIGURATOR = "mem_cache.kv_cache_configurator:KVCacheConfigurator"

BUILD_BACKENDS = f"{_RUNNER}.init_attention_backends"
CAPTURE = f"{_RUNNER}.init_cuda_graphs"
RECAPTURE = f"{_RUNNER}.init_decode_cuda_graph"
RECAPTURE_ELASTIC = f"{_RUNNER}._recapture_elastic_cuda_graphs"
LOGITS_ROWS = f"{_RUNNER}.max_decode_logits_rows"
CAPTURE_INPUT = "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner.get_spec_info"
KV_BYTES = f"{_CONFIGURATOR}._profile_available_bytes"
ROW_HEADROOM = "mem_cache.kv_cache_configurator:get_req_to_token_extra_context_len"
STATE_POOL = "mem_cache.memory_pool:HybridReqToTokenPool._init_mamba_pool"
WINDOW_PLAN = (
    "layers.attention.flashinfer_backend:FlashInferIndicesUpdaterPrefill.update_sliding_window"
)
TRITON_ATTEND = "layers.attention.triton_backend:TritonAttnBackend.forward_extend"
MROPE = f"{_BATCH}._compute_mrope_positions_decode"
UNPAD = f"{_BATCH}.post_forward_mlp_sync_batch"
SHRINK_LORA = "lora.backend.base_backend:BaseLoRABackend.resize_cuda_graph_moe_buffers"


@functools.cache
def install() -> None:
    """In a scheduler, after the weights are loaded and before the pools are made."""
    from sglang.srt.runtime_context import attention_backends, get_spec

    from . import chain, graphs, memory, widths

    # SGLang allocates two steps ahead, but at page size 1 a request's row has room for only one.
    widest = get_spec().speculative_num_draft_tokens
    around(ROW_HEADROOM, lambda headroom: max(headroom(), 2 * widest + 4))
    around(CAPTURE_INPUT, chain.input_for_capture)
    around(UNPAD, chain.unpad)
    around(WINDOW_PLAN, chain.plan_as_prefill)
    if attention_backends()[1] == "triton":
        around(TRITON_ATTEND, chain.attend_as_decode)
    if not widths.stock_decode():
        return  # SGLang's own set-up for one width is all that is needed

    def build_backends(build: Callable[..., None], runner: Any) -> None:
        with graphs.as_stock(runner), graphs.stock_settings():
            build(runner)

    def capture(original: Callable[..., None], runner: Any, **options: Any) -> None:
        with graphs.as_stock(runner):
            original(runner, **options)

    def recapture(original: Callable[..., None], runner: Any) -> None:
        capture(original, runner)
        graphs.of(runner).capture()

    def logits_rows(original: Callable[..., int], runner: Any) -> int:
        ours = memory.graph_rows(runner.model_config, memory.state_slots(runner))
        return max(original(runner), ours)

    def mrope(original: Callable[..., None], forward_batch: Any, runner: Any, batch: Any) -> None:
        """Without the host's lengths, a DECODE step gets its positions as a verify step does."""
        if forward_batch.seq_lens_cpu is not None:
            return original(forward_batch, runner, batch)
        forward_batch.compute_spec_mrope_positions(runner, batch, forward_batch.positions)

    reserve = memory.Reserve()
    around(KV_BYTES, reserve.kv_bytes)
    around(STATE_POOL, reserve.make_state_pool)
    around(BUILD_BACKENDS, build_backends)
    around(CAPTURE, capture)
    around(RECAPTURE, recapture)
    around(RECAPTURE_ELASTIC, recapture)
    around(LOGITS_ROWS, logits_rows)
    around(MROPE, mrope)
    around(SHRINK_LORA, lambda *_: False)  # all sets of graphs share these buffers
