"""What both SGLang plugins need to attach: the tested version, and the names that they share."""

from .patching import Patcher

TESTED_VERSION = "0.5.23"
SGLANG = Patcher("SGLang", "sglang.srt", TESTED_VERSION)
around, after = SGLANG.around, SGLANG.after

START_FRONTEND = "managers.tokenizer_manager:TokenizerManager.init_request_dispatcher"
START_SCHEDULER = "managers.scheduler:Scheduler.init_request_dispatcher"

_PARTS = "managers.scheduler_components"
# The class in `sglang.srt` of each variable or attribute with this name, in both plugins.
COMMON_CLASSES = {
    "batch": "managers.schedule_batch:ScheduleBatch",
    "ipc_channels": f"{_PARTS}.ipc_channels:SchedulerIpcChannels",
    "kv": "managers.schedule_batch:ReqKvInfo",
    "manager": "managers.tokenizer_manager:TokenizerManager",
    "model_config": "configs.model_config:ModelConfig",
    "ngram_embedding_manager": (
        "model_executor.model_runner_components.ngram_embedding_manager:NgramEmbeddingManager"
    ),
    "output": "layers.logits_processor:LogitsProcessorOutput",
    "req": "managers.schedule_batch:Req",
    "req_to_token_pool": "mem_cache.memory_pool:HybridReqToTokenPool",
    "result": "managers.utils:GenerationBatchResult",
    "runner": "model_executor.model_runner:ModelRunner",
    "running_batch": "managers.schedule_batch:ScheduleBatch",
    "sampling_params": "sampling.sampling_params:SamplingParams",
    "scheduler": "managers.scheduler:Scheduler",
    "send_to_tokenizer": f"{_PARTS}.output_sender:SenderWrapper",
}
