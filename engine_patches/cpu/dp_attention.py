"""DP attention on a CPU."""

from collections.abc import Callable
from typing import Any

from ..sglang_patching import around

# An idle group learns of another's request only between two of its sleeps.
IDLE_MILLISECONDS = 20

_GROUP = "distributed.parallel_state:GroupCoordinator"
GATHER = f"{_GROUP}.all_gather_into_tensor"
SCATTER = f"{_GROUP}.reduce_scatter_tensor"
EXCHANGE = f"{_GROUP}.all_to_all_single"
SLEEP = "managers.scheduler_components.idle_sleeper:IdleSleeper.maybe_sleep"


def install() -> None:
    """Comes as SGLang imports its model runner, when the server's arguments may be unknown."""
    from sglang.srt.layers import dp_attention
    from sglang.srt.model_executor import forward_batch_info

    # SGLang has these paths, but takes them only where it has its own CPU kernels.
    forward_batch_info._is_cpu = True  # pads a batch without pinned memory
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    around(GATHER, lambda _, group, *tensors: group._all_gather_into_tensor(*tensors))
    around(SCATTER, lambda _, group, *tensors: group._reduce_scatter_tensor(*tensors))
    around(EXCHANGE, lambda _, group, *tensors: group._all_to_all_single(*tensors))
    around(SLEEP, _sleep)


def _sleep(sleep: Callable[[Any], None], sleeper: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    if get_parallel().attn_dp_enabled:
        sleeper.poller.poll(IDLE_MILLISECONDS)
    else:
        sleep(sleeper)
