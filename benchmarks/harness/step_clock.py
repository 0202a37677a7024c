"""An SGLang plugin for `step_overhead`: it splits the scheduler's thread time, in any release.

Timers go around SGLang's methods before our plugin wraps them, and again afterwards. What lies
between the two is the plugin's.

A GPU's host runs neither the model nor the kernel, which on a CPU would empty the processor's
caches at every step. So both are left out: every token is 0, and every draft is accepted.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

LOG = "STEP_CLOCK_LOG"
CORE = "STEP_CLOCK_CORE"  # for the scheduler alone
# From the end of a step to the launch of the next: the verdict, drafts, the plan and the inputs.
BETWEEN = "between steps"
# While the device runs the pass: launching the sampler and building the result. Without the kernel.
SAMPLING = "after the launch"
FINISHING = "finding answers' ends"  # inside SGLang's processing of a result
PARTS = (BETWEEN, SAMPLING, FINISHING)


class Clock:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.parts, self._since = ["other"], 0.0

    def charge(self) -> None:
        now = time.thread_time()
        self.seconds[self.parts[-1]] += now - self._since
        self._since = now

    def wrap(self, owner: Any, name: str, part: str, then: str | None = None) -> None:
        """Charges a function's time to `part`, and the rest of its caller's to `then`."""
        original: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            self.charge()
            self.parts.append(part)
            try:
                return original(*args, **kwargs)
            finally:
                self.charge()
                self.parts.pop()
                if then:
                    self.parts[-1] = then

        setattr(owner, name, timed)


def leave_out_the_device() -> None:
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput

    from spectre.engine_patches.verify import Accepted, host

    def forward(runner: Any, batch: Any, **_: Any) -> Any:
        rows = batch.batch_size if batch.extend_seq_lens is not None else len(batch.input_ids)
        logits = torch.empty(rows, runner.model_config.vocab_size)
        return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=logits), False)

    def verify(logits: Any, batch: Any, floors: Any) -> Accepted:
        counts = batch.lengths.clone()
        return Accepted(counts, counts.new_zeros(len(counts), batch.width))

    ModelRunner.forward, host.verify = forward, verify


def register() -> None:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components import batch_result_processor, request_receiver
    from sglang.srt.managers.tp_worker import TpModelWorker

    from spectre.engine_patches.sglang_plugin import widths
    from spectre.engine_patches.verify import host

    leave_out_the_device()
    widths.any_width = lambda: False
    widths.ROW_BUDGET = 1024  # so that 128 requests may have 8 rows each
    clock, run_event_loop = Clock(), Scheduler.run_event_loop
    hooked = (
        (Scheduler, "ingest_requests", BETWEEN),
        (Scheduler, "process_batch_result", BETWEEN),
        (
            batch_result_processor.SchedulerBatchResultProcessor,
            "_resolve_spec_v2_tokens",
            FINISHING,
        ),
    )
    for owner, name, _ in hooked:
        clock.wrap(owner, name, "other")
    clock.wrap(TpModelWorker, "forward_batch_generation", "other", then=SAMPLING)
    clock.wrap(host, "verify", "other")

    def timed_event_loop(scheduler: Any) -> None:
        for owner, name, part in hooked:
            clock.wrap(owner, name, part)
        # With SGLang's read of its socket, which unpickles the drafts.
        clock.wrap(request_receiver.SchedulerRequestReceiver, "_pull_raw_reqs", BETWEEN)
        clock.wrap(scheduler.draft_worker, "forward_batch_generation", BETWEEN)
        run_batch = scheduler.run_batch

        def logged(batch: Any) -> Any:
            result = run_batch(batch)
            step = {part: clock.seconds.pop(part, 0.0) for part in PARTS}
            step |= {"batch": len(batch.reqs), "width": result.speculative_output_stride}
            with open(os.environ[LOG], "a") as log:
                print(json.dumps(step), file=log)
            return result

        scheduler.run_batch = logged
        os.sched_setaffinity(0, {int(os.environ[CORE])})
        run_event_loop(scheduler)

    Scheduler.run_event_loop = timed_event_loop
