"""Where the plugin attaches to SGLang's server and scheduler, and the check of all its hooks."""

import functools
import logging
import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from ..sglang_patching import START_FRONTEND, START_SCHEDULER, TESTED_VERSION, after, around

logger = logging.getLogger(__name__)

_TOKENIZER = "managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = "managers.scheduler:Scheduler"
_RECEIVER = "managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_RESULTS = "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"

TOKENIZED = f"{_TOKENIZER}._create_tokenized_object"
SEND_REQUEST = f"{_TOKENIZER}._send_one_request"
LORA_CHECK = "arg_groups.lora_hook:check_lora_speculative_compatibility"
INGEST = f"{_SCHEDULER}.ingest_requests"
PROCESS_RESULT = f"{_SCHEDULER}.process_batch_result"
PENALIZERS = "sampling.penaltylib:BatchedPenalizerOrchestrator.__init__"
RECEIVE = f"{_RECEIVER}._pull_raw_reqs"
RESOLVE_TOKENS = f"{_RESULTS}._resolve_spec_v2_tokens"

REQUIRED = (
    *(START_FRONTEND, TOKENIZED, SEND_REQUEST, LORA_CHECK),
    *(START_SCHEDULER, INGEST, RECEIVE, PROCESS_RESULT, RESOLVE_TOKENS, PENALIZERS),
    # Called, not wrapped:
    f"{_TOKENIZER}._dispatch_to_scheduler",
    f"{_TOKENIZER}.auto_create_handle_loop",
    "entrypoints.http_server:app.build_middleware_stack",
    "layers.logprob_processor:compute_spec_logprobs",
    "layers.sampler:apply_custom_logit_processor",
    "managers.schedule_batch:Req.update_finish_state",
    "speculative.base_spec_worker:BaseSpecWorker.init_cuda_graphs",
    "speculative.ngram_info:NgramVerifyInput",
    "speculative.spec_utils:mamba_track_grid",
    "speculative.spec_utils:record_stream_for_v2_verify",
)


def check(*extra_names: str) -> None:
    installed = version("sglang")
    missing = []
    for name in (*REQUIRED, *extra_names):
        try:
            pkgutil.resolve_name(f"sglang.srt.{name}")
        except (ImportError, AttributeError):
            missing.append(f"sglang.srt.{name}")
    if missing:
        raise RuntimeError(
            f"SPECTRE cannot run on SGLang {installed}, which lacks {', '.join(missing)}."
            f" Install sglang=={TESTED_VERSION}, or start without --speculative-algorithm SPECTRE."
        )
    if installed.partition("+")[0] != TESTED_VERSION:
        logger.warning(
            "SPECTRE is tested with SGLang %s, and this is %s. Every hook is there, but run the"
            " exactness suite before you rely on it.",
            TESTED_VERSION,
            installed,
        )


@functools.cache
def install_frontend() -> None:
    from . import frontend, tagging

    after(START_FRONTEND, lambda _, manager: frontend.mount(manager))
    after(TOKENIZED, lambda request, *_, **__: tagging.attach_note(request))
    around(SEND_REQUEST, tagging.count_samples)
    around(LORA_CHECK, lambda *_: None)  # it passes NGRAM, but only under that name


@functools.cache
def install_scheduler() -> None:
    from . import finishing
    from .scheduling import SchedulerHook

    def start(_: None, scheduler: Any) -> None:
        hook = SchedulerHook(scheduler)
        around(INGEST, hook.ingest)
        around(RECEIVE, hook.receive)
        around(PROCESS_RESULT, hook.process)

    def without_penalizers(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """SGLang's keep dense counts, one token a step, which nothing would read."""
        init(*args, **kwargs | {"penalizers": set()})

    after(START_SCHEDULER, start)
    around(PENALIZERS, without_penalizers)
    after(RESOLVE_TOKENS, finishing.cut_runs)
