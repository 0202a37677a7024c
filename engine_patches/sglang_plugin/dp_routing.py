"""How the plugin's messages travel where a server has several replicas or attention groups.

SGLang would take them for control messages. Under DP attention it sends those to the first group
alone, whose leader then broadcasts its own to all ranks.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints import engine as launcher
from sglang.srt.managers.data_parallel_controller import run_data_parallel_controller_process
from sglang.srt.managers.io_struct import sock_send

from ..sglang_patching import around
from ..target.draft_table import replica_of
from . import ipc

RELAY = "managers.data_parallel_controller:DataParallelController.send_control_message"
SPLIT = (
    "managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
    "._split_work_and_control_reqs"
)


def install_frontend() -> None:
    """Not a wrapper, since a spawned process gets its function by name."""
    launcher.run_data_parallel_controller_process = run_controller


def run_controller(**options: Any) -> None:
    around(RELAY, _relay)
    run_data_parallel_controller_process(**options)


def _relay(as_control: Callable[[Any, Any], None], controller: Any, message: Any) -> None:
    if isinstance(message, ipc.LinkChanged):
        controller.send_to_all_workers(message)
    elif isinstance(message, ipc.LinkInput):
        for replica in set(map(replica_of, message.drafts.sequences)):
            if controller.status[replica]:
                sock_send(controller.workers[replica], message)
    else:
        as_control(controller, message)


def install_scheduler() -> None:
    around(SPLIT, _plans_as_work)


def _plans_as_work(
    split: Callable[..., tuple[list[Any], list[Any]]], receiver: Any, messages: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Work stays inside its group."""
    plans = [message for message in messages if isinstance(message, ipc.NextStep)]
    others = [message for message in messages if not isinstance(message, ipc.NextStep)]
    work, control = split(receiver, others)
    return work + plans, control
