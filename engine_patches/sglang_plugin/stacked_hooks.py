"""Every place where the plugin attaches to SGLang's own speculation."""

import functools
import time
from collections.abc import Callable
from typing import Any

from ..sglang_patching import after, around
from .forward_hooks import KV_BYTES, LOGITS_ROWS, RECAPTURE, ROW_HEADROOM

_WORKER = "speculative.eagle_worker_v2:EAGLEWorkerV2"

CAPTURE = f"{_WORKER}.init_cuda_graphs"
STEP = f"{_WORKER}.forward_batch_generation"
TARGET_FORWARD = "managers.tp_worker:TpModelWorker.forward_batch_generation"
VERIFY_INPUT = "speculative.eagle_worker_v2:build_eagle_verify_input"
GRAMMAR_MASK = "speculative.eagle_worker_common:build_grammar_vocab_mask"
SAMPLE = "speculative.eagle_worker_common:eagle_sample"
HOST_LENGTHS = "managers.overlap_utils:FutureMap.resolve_seq_lens_cpu"
RESERVED_TOKENS = "managers.tokenizer_manager:compute_num_reserved_tokens"


@functools.cache
def install_frontend() -> None:
    # Wide steps stop short of the context's end, so prompts may be as long as without us.
    around(RESERVED_TOKENS, _at_the_local_width)


@functools.cache
def install_scheduler() -> None:
    """After the target's weights are loaded, and before the pools are made."""
    from sglang.srt.runtime_context import max_speculative_num_draft_tokens

    from . import memory, widths

    def logits_rows(original: Callable[..., int], runner: Any) -> int:
        stock = _at_the_local_width(original, runner)
        return max(stock, memory.graph_rows(runner.model_config, None))

    if max_speculative_num_draft_tokens() > widths.narrowest():
        around(ROW_HEADROOM, lambda room: max(room(), 2 * max_speculative_num_draft_tokens() + 4))
        around(KV_BYTES, memory.kv_bytes_beside_a_drafter)
        around(LOGITS_ROWS, logits_rows)
    after(CAPTURE, lambda _, eagle_worker: _attach(eagle_worker))


def _at_the_local_width(function: Callable[..., int], *args: Any) -> int:
    from sglang.srt.runtime_context import get_spec

    with get_spec().override(max_speculative_num_draft_tokens=None):
        return function(*args)


def _attach(eagle_worker: Any) -> None:
    from . import widths
    from .stacked import Stacked

    stacked = Stacked(eagle_worker)
    if stacked.model_runner.sliding_window_size and widths.verify_backend() == "flashinfer":
        # Past the window, its verify steps attend to the first tokens in place of the last.
        raise ValueError(
            "SPECTRE does not work with a sliding window on --attention-backend flashinfer on top"
            " of the server's own speculation: use triton"
        )
    vars(eagle_worker)["verifier"] = stacked  # where the scheduler's hook looks
    stacked.make_slots()
    stacked.graphs.capture()

    def recapture(_: None, runner: Any) -> None:
        if runner is stacked.model_runner:
            stacked.graphs.capture()

    def host_lengths(resolve: Callable[..., None], *args: Any, **options: Any) -> None:
        """Some attention back ends block here, until the step in flight has verified."""
        began = time.monotonic()
        resolve(*args, **options)
        stacked.hook.blocked(time.monotonic() - began)

    around(STEP, stacked.forward)
    around(TARGET_FORWARD, stacked.prefill)
    around(VERIFY_INPUT, stacked.choose)
    around(GRAMMAR_MASK, stacked.advance_grammars)
    around(SAMPLE, stacked.sample)
    around(HOST_LENGTHS, host_lengths)
    after(RECAPTURE, recapture)
