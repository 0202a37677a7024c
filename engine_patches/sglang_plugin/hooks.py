"""Where the plugin attaches to SGLang's server and scheduler, and the check of all its hooks."""

import functools
from collections.abc import Callable
from typing import Any

from ..protocol import TARGET_VARIABLE
from ..sglang_patching import COMMON_CLASSES, SGLANG, START_FRONTEND, START_SCHEDULER, after, around

_TOKENIZER = "managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = "managers.scheduler:Scheduler"
_RECEIVER = "managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_RESULTS = "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
_GRAPH_RUNNER = "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"

TOKENIZED = f"{_TOKENIZER}._create_tokenized_object"
SEND_REQUEST = f"{_TOKENIZER}._send_one_request"
INGEST = f"{_SCHEDULER}.ingest_requests"
PROCESS_RESULT = f"{_SCHEDULER}.process_batch_result"
PENALIZERS = "sampling.penaltylib:BatchedPenalizerOrchestrator.__init__"
RECEIVE = f"{_RECEIVER}._pull_raw_reqs"
RESOLVE_TOKENS = f"{_RESULTS}._resolve_spec_v2_tokens"
SEND_OUTPUT = "managers.scheduler_components.output_streamer:SchedulerOutputStreamer.stream_output"
OUTPUT_ARRIVES = "managers.tokenizer_manager:ReqState.append_text"
STREAM_OUTPUTS = f"{_TOKENIZER}._stream_one_response"
CHECK_STOPS = "managers.schedule_batch:Req._check_str_based_finish"
KEEP_SESSION_KV = "session.streaming_session:StreamingSession.try_cache_finished_req"

# The class of each variable or attribute with this name, for `usage`.
CLASSES = COMMON_CLASSES | {
    "algorithm": "speculative.spec_info:SpeculativeAlgorithm",
    "args": "server_args:ServerArgs",
    "attn_backend": "layers.attention.base_attn_backend:AttentionBackend",
    "cache": "mem_cache.unified_radix_cache:UnifiedRadixCache",
    "configurator": "mem_cache.kv_cache_configurator:KVCacheConfigurator",
    "controller": "managers.data_parallel_controller:DataParallelController",
    "decode_req": "disaggregation.decode:DecodeRequest",
    "draft_input": "speculative.eagle_info:EagleDraftInput",
    "draft_runner": "model_executor.model_runner:ModelRunner",
    "drafter": "speculative.eagle_worker_v2:EagleDraftWorker",
    "eagle_worker": "speculative.eagle_worker_v2:EAGLEWorkerV2",
    "forward_batch": "model_executor.forward_batch_info:ForwardBatch",
    "forwarded": "managers.utils:GenerationBatchResult",
    "future_map": "managers.overlap_utils:FutureMap",
    "graph_runner": _GRAPH_RUNNER,
    "grammar": "constrained.base_grammar_backend:BaseGrammarObject",
    "kv_index_translator": "mem_cache.kv_index_translator:KVIndexTranslator",
    "layer": "layers.radix_attention:RadixAttention",
    "model_runner": "model_executor.model_runner:ModelRunner",
    "params": "sampling.sampling_params:SamplingParams",
    "prealloc_queue": "disaggregation.decode:DecodePreallocQueue",
    "processor": _RESULTS,
    "request_receiver": _RECEIVER,
    "sampling_info": "sampling.sampling_batch_info:SamplingBatchInfo",
    "session": "session.session_controller:Session",
    "skipper": "managers.scheduler_components.recv_skipper:SchedulerRecvSkipper",
    "state": "managers.tokenizer_manager:ReqState",
    "sync_info": "managers.scheduler_components.dp_attn:MLPSyncBatchInfo",
    "target_worker": "managers.tp_worker:TpModelWorker",
    "transfer_queue": "disaggregation.decode:DecodeTransferQueue",
    "triton": "layers.attention.triton_backend:TritonAttnBackend",
    "verify_input": "speculative.eagle_info:EagleVerifyInput",
}


def check() -> None:
    SGLANG.require(__package__, CLASSES, f"--speculative-algorithm SPECTRE and {TARGET_VARIABLE}")
    SGLANG.warn_if_untested()


@functools.cache
def install_frontend() -> None:
    from . import dp_routing, frontend, tagging, token_events

    after(START_FRONTEND, lambda _, manager: frontend.mount(manager))
    after(TOKENIZED, lambda request, *_, **__: tagging.attach_note(request))
    around(SEND_REQUEST, tagging.count_samples)
    around(OUTPUT_ARRIVES, token_events.hold_back)
    around(STREAM_OUTPUTS, token_events.one_at_a_time)
    dp_routing.install_frontend()


@functools.cache
def install_scheduler() -> None:
    from . import disaggregation, dp_attention, finishing, sessions
    from .token_output import RunSplitter

    def start(_: None, scheduler: Any) -> None:
        hook = disaggregation.hook_for(scheduler)
        around(INGEST, hook.ingest)
        around(RECEIVE, hook.receive)
        around(PROCESS_RESULT, hook.process)
        verifier = scheduler.draft_worker.verifier
        around(KEEP_SESSION_KV, functools.partial(sessions.keep_written_kv, verifier))

    def without_penalizers(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """SGLang's keep dense counts, one token a step, which nothing would read."""
        init(*args, **kwargs | {"penalizers": set()})

    after(START_SCHEDULER, start)
    around(PENALIZERS, without_penalizers)
    after(RESOLVE_TOKENS, finishing.cut_runs)
    around(CHECK_STOPS, finishing.check_last_token)
    splitter = RunSplitter()
    after(RESOLVE_TOKENS, lambda runs, _, __, batch: splitter.note(runs, batch))
    around(SEND_OUTPUT, splitter.stream)
    dp_attention.install()
