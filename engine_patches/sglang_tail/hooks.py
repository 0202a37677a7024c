"""Every place where the drafter plugin attaches to SGLang."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from .. import usage
from ..sglang_patching import (
    COMMON_CLASSES,
    SGLANG,
    START_FRONTEND,
    START_SCHEDULER,
    TESTED_VERSION,
    after,
    around,
)

logger = logging.getLogger(__name__)

_SCHEDULER = "managers.scheduler:Scheduler"
_PARTS = "managers.scheduler_components"

INGEST = f"{_SCHEDULER}.ingest_requests"
SLEEP = f"{_SCHEDULER}.maybe_sleep_on_idle"
FLUSH = f"{_SCHEDULER}.flush_cache"
OFFLOAD = f"{_PARTS}.weight_updater:SchedulerWeightUpdaterManager.release_memory_occupation"
CHECK_TOKENS = f"{_PARTS}.invariant_checker:SchedulerInvariantChecker._check_full_pool"
CHECK_WINDOWS = f"{_PARTS}.invariant_checker:SchedulerInvariantChecker._check_swa_pool"
COUNT_SLOTS = f"{_PARTS}.pool_stats_observer:SchedulerPoolStatsObserver.session_held_req_count"

# The class of each variable or attribute with this name, for `usage`.
CLASSES = COMMON_CLASSES | {
    "allocator": "mem_cache.allocator.swa:SWATokenToKVPoolAllocator",
    "grammar_manager": "constrained.grammar_manager:GrammarManager",
    "server_args": "server_args:ServerArgs",
    "table": "mem_cache.memory_pool:ReqToTokenPool",
    "tp_worker": "managers.tp_worker:TpModelWorker",
    "tree": "mem_cache.unified_radix_cache:UnifiedRadixCache",
    "weights": f"{_PARTS}.weight_updater:SchedulerWeightUpdaterManager",
}

Original = Callable[..., Any]


def install() -> None:
    """Streams borrow from the pools that native requests live in, so no other version will do."""
    if (installed := version("sglang")).partition("+")[0] != TESTED_VERSION:
        logger.warning(
            "SPECTRE: the drafter plugin needs SGLang %s, and this is %s. It is off, and drafts"
            " take the stock route.",
            TESTED_VERSION,
            installed,
        )
        return
    if missing := usage.missing(__package__, CLASSES, SGLANG.root):
        logger.warning(
            "SPECTRE: this SGLang lacks %s. The drafter plugin is off, and drafts take the stock"
            " route.",
            ", ".join(missing),
        )
        return
    from sglang.srt.managers.io_struct import hook_custom_types

    from . import endpoint, ipc

    hook_custom_types(*ipc.TYPES)
    after(START_FRONTEND, lambda _, manager: endpoint.mount(manager))
    _hook_scheduler()


def _hook_scheduler() -> None:
    from .scheduling import Tail

    tail: Tail  # a process has one scheduler, which is made before any of the other hooks runs

    def start(_: None, scheduler: Any) -> None:
        nonlocal tail
        tail = Tail(scheduler)

    def ingest(original: Original, *args: Any, **kwargs: Any) -> Any:
        return tail.run(lambda: original(*args, **kwargs))

    def without_streams(original: Original, *args: Any, **kwargs: Any) -> Any:
        tail.drop_all()
        return original(*args, **kwargs)

    def check_tokens(original: Original, checker: Any, stats: Any, uncached: int = 0) -> Any:
        return original(checker, stats, uncached + tail.private_tokens)

    after(START_SCHEDULER, start)
    around(INGEST, ingest)
    around(SLEEP, lambda sleep, scheduler: None if tail.busy else sleep(scheduler))
    around(FLUSH, without_streams)
    around(OFFLOAD, without_streams)
    around(CHECK_TOKENS, check_tokens)
    around(CHECK_WINDOWS, check_tokens)
    around(COUNT_SLOTS, lambda count, observer: count(observer) + tail.slots)
