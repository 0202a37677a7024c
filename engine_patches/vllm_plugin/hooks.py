"""Where the plugin attaches to vLLM's arguments, API server and engine core."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

from ..patching import Patcher
from ..protocol import TARGET_VARIABLE, link_key

VLLM = Patcher("vLLM", "vllm", "0.33.0")
around, after = VLLM.around, VLLM.after

RAY_VARIABLES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"

_ARGUMENTS = "engine.arg_utils:EngineArgs"
_CORE = "v1.engine.core:EngineCoreProc"
_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_OUTPUTS = "v1.engine.output_processor:OutputProcessor"

CONFIGURE = f"{_ARGUMENTS}.create_engine_config"
CONFIGURE_SPECULATION = f"{_ARGUMENTS}.create_speculative_config"
DROP_SCHEDULE_UNDER_DP = "config.vllm:VllmConfig._maybe_disable_dynamic_sd_for_data_parallel"
REFUSE_MIN_P_AND_BIAS = "sampling_params:SamplingParams._validate_spec_decode"
REFUSE_BEAM_ALLOWLIST = "sampling_params:BeamSearchParams.configure_logprobs"

ADD_MIDDLEWARE = "entrypoints.launchers.app:init_entrypoints_middleware"
ASSIGN_ID = "v1.engine.input_processor:InputProcessor.assign_request_id"
UTILITY_REPLY = "v1.engine.core_client:_process_utility_output"
NEW_COLLECTOR = "v1.engine.async_llm:RequestOutputCollector"
PROCESS_OUTPUTS = f"{_OUTPUTS}.process_outputs"

READ_INPUT = f"{_CORE}._process_input_queue"
HANDLE_INPUT = f"{_CORE}._handle_client_request"
HAS_REQUESTS = f"{_SCHEDULER}.has_requests"
SCHEDULE = f"{_SCHEDULER}.schedule"
GRAMMAR_MASKS = f"{_SCHEDULER}.get_grammar_bitmask"
UPDATE = f"{_SCHEDULER}.update_from_output"

START_WORKER = "v1.worker.worker_base:WorkerWrapperBase.init_device"

# The class of each variable or attribute with this name, for `usage`.
CLASSES = {
    "args": _ARGUMENTS,
    "client": "v1.engine.core_client:AsyncMPClient",
    "compilation_config": "config.compilation:CompilationConfig",
    "config": "config.vllm:VllmConfig",
    "core": _CORE,
    "core_output": "v1.engine:EngineCoreOutput",
    "core_request": "v1.engine:EngineCoreRequest",
    "llm": "v1.engine.async_llm:AsyncLLM",
    "model_config": "config.model:ModelConfig",
    "model_executor": "v1.executor.abstract:Executor",
    "parallel_config": "config.parallel:ParallelConfig",
    "params": "sampling_params:SamplingParams",
    "processor": _OUTPUTS,
    "reply": "v1.engine:UtilityOutput",
    "request": "v1.request:Request",
    "step_output": "v1.outputs:ModelRunnerOutput",
    "scheduled": "v1.core.sched.output:SchedulerOutput",
    "scheduler": _SCHEDULER,
    "scheduler_config": "config.scheduler:SchedulerConfig",
    "speculative_config": "config.speculative:SpeculativeConfig",
    "wrapper": "v1.worker.worker_base:WorkerWrapperBase",
}


def install() -> None:
    VLLM.require(__package__, CLASSES, TARGET_VARIABLE)
    from . import arguments, frontend, support, tagging

    def configured(config: Any, *_: Any, **__: Any) -> None:
        VLLM.warn_if_untested()
        link_key()  # so that one that no gateway could send stops the start
        # Engine cores that are Ray actors get only the variables that are named here.
        os.environ[RAY_VARIABLES] = f"{os.environ.get(RAY_VARIABLES, '')},{TARGET_VARIABLE}"
        support.refuse_unsupported(config)

    around(CONFIGURE_SPECULATION, arguments.with_room_for_drafts)
    after(CONFIGURE, configured)
    # The plugin's schedule is one number for all batch sizes, so ranks cannot differ.
    around(DROP_SCHEDULE_UNDER_DP, lambda *_: None)
    around(REFUSE_MIN_P_AND_BIAS, lambda *_: None)  # the plugin draws with the plain sampler
    around(REFUSE_BEAM_ALLOWLIST, _as_without_speculation)

    after(ADD_MIDDLEWARE, lambda _, __, app, *___: frontend.mount(app, _install_frontend))
    around(ASSIGN_ID, tagging.attach_tag)
    around(READ_INPUT, lambda read, core: _start_core(core)(read))
    around(START_WORKER, _start_worker)


def _as_without_speculation(
    check: Callable[..., None], beams: Any, params: Any, config: Any
) -> None:
    config = copy.copy(config)
    config.speculative_config = None
    check(beams, params, config)


def _install_frontend(on_reply: Callable[..., None], has_parser: bool) -> None:
    from . import token_events

    around(UTILITY_REPLY, on_reply)
    if has_parser:
        around(NEW_COLLECTOR, token_events.new_collector)
        around(PROCESS_OUTPUTS, token_events.split_runs)


@functools.cache
def _start_core(core: Any) -> Callable[[Callable[[Any], None]], None]:
    """Before its first input. A spawned core loads plugins too late to wrap its `__init__`."""
    from .core import CoreHook

    hook = CoreHook(core)
    around(HANDLE_INPUT, hook.channel.receive)
    around(HAS_REQUESTS, hook.has_requests)
    around(SCHEDULE, hook.steps.schedule)
    around(GRAMMAR_MASKS, hook.grammar_masks)
    after(UPDATE, lambda _, __, scheduled, result: hook.steps.ended(scheduled, result))
    return hook.before_step


def _start_worker(start: Callable[[Any], None], wrapper: Any) -> None:
    """Only now, since the model runner must not be imported before its platform is set up."""
    from .worker import hooks

    hooks.install(wrapper.vllm_config)
    start(wrapper)
