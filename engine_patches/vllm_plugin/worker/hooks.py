"""Where the plugin attaches to vLLM's V2 model runner."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...protocol import TARGET_VARIABLE
from ..hooks import CLASSES as COMMON
from ..hooks import VLLM, after, around
from ..widths import Widths

_WORKER = "v1.worker.gpu_worker:Worker"
_RUNNER = "v1.worker.gpu.model_runner:GPUModelRunner"
_GRAPHS = "v1.worker.gpu.cudagraph_utils:CudaGraphManager"
_STATES = "v1.worker.gpu.states:RequestState"

LOAD = f"{_RUNNER}.load_model"
EXECUTE = f"{_RUNNER}.execute_model"
PREPARE = f"{_RUNNER}.prepare_inputs"
SAMPLE = f"{_RUNNER}.sample_tokens"
SORT_BATCH = "v1.worker.gpu.model_runner:sort_batch_req_ids"
WARM_UP = "v1.worker.gpu.warmup:_warmup_kernels"
IDLE_STEP = f"{_WORKER}.execute_dummy_batch"
MAP_ADAPTERS = "v1.worker.gpu.lora_utils:LoraState.make_lora_inputs"
NEW_STATES = f"{_STATES}.__init__"
PROPOSE_NGRAMS = "v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator.propose"
CHOOSE_GRAPH_MODE = "config.compilation:CompilationConfig.resolve_cudagraph_mode_and_sizes"
LIST_GRAPHS = f"{_GRAPHS}._init_candidates"

CLASSES = COMMON | {
    "batch": "v1.worker.gpu.input_batch:InputBatch",
    "batch_state": "v1.worker.gpu.model_runner:BatchReqState",
    "draft_tokens_handler": "v1.worker.gpu.spec_decode.utils:DraftTokensHandler",
    "manager": _GRAPHS,
    "pending": "v1.worker.gpu.async_utils:AsyncOutput",
    "req_states": _STATES,
    "runner": _RUNNER,
    "sampler": "v1.worker.gpu.sample.sampler:Sampler",
    "worker": _WORKER,
}


def install(config: Any) -> None:
    VLLM.require(__package__, CLASSES, TARGET_VARIABLE)
    from . import one_width
    from .graphs import Graphs
    from .step import Step

    widths = Widths(config)
    step, graphs = Step(widths), Graphs(widths)
    after(LOAD, lambda _, runner, *__, **___: step.attach(runner))
    around(EXECUTE, step.execute)
    around(PREPARE, step.prepare)
    around(MAP_ADAPTERS, step.adapters)
    around(SAMPLE, step.sample)
    around(SORT_BATCH, one_width.sort_batch)
    around(WARM_UP, partial(one_width.warm_up, widths))
    around(IDLE_STEP, partial(one_width.idle_step, widths))
    around(CHOOSE_GRAPH_MODE, graphs.choose_mode)
    around(LIST_GRAPHS, graphs.list_for_each_width)
    if widths.narrowest == 1:  # `ngram` is only a stand-in
        around(NEW_STATES, _with_tokens_on_the_host)
        around(PROPOSE_NGRAMS, lambda _, own, batch, *__, **___: own.drafts[: batch.num_reqs])


def _with_tokens_on_the_host(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """For `ngram`, vLLM would keep max_num_seqs * max_model_len ids in the GPU's memory."""
    init(*args, **kwargs | {"use_dense_all_token_ids": False})
