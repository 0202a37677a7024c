"""What an SGLang server's flags, as /server_info states them, mean for drafting."""

from collections.abc import Iterator
from math import lcm
from statistics import fmean
from typing import Any

from spectre.engine_patches.sglang_support import STACKABLE, unstackable
from spectre.engine_patches.target.widths import STACKED_WIDTHS
from spectre.gateway.engines.base import DRAFT_PRIORITY
from spectre.gateway.engines.http import positive
from spectre.gateway.engines.local_speculation import MAX_LOCAL_LENGTH, LocalSpeculation

Settings = dict[str, Any]

MAX_RANKS = 1024
CHECKPOINT_TOKENS = 64  # between the recurrent states that a prefill caches
# For any other sampling parameter, null is neutral.
_NEUTRAL = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_new_tokens": 0,
    "n": 1,
}


def local_speculation(settings: Settings) -> LocalSpeculation | None:
    algorithm = str(settings.get("speculative_algorithm") or "").upper()
    if algorithm in ("", "SPECTRE"):
        return None
    width = positive(settings.get("speculative_num_draft_tokens")) or 2
    steps = positive(settings.get("speculative_num_steps")) if algorithm in STACKABLE else None
    length = min(max(steps or width - 1, 1), MAX_LOCAL_LENGTH)
    states = settings.get("internal_states")
    averages = [
        average
        for state in (states if isinstance(states, list) else ())
        if isinstance(state, dict)
        and isinstance(average := state.get("avg_spec_accept_length"), int | float)
        and average >= 1
    ]
    return LocalSpeculation(
        algorithm,
        length,
        refused=tuple(unstackable(settings)),
        widths=() if serves_adapters(settings) or recurrent(settings) else STACKED_WIDTHS,
        acceptance_length=min(fmean(averages), length + 1) if averages else None,
    )


def serves_adapters(settings: Settings) -> bool:
    return bool(settings.get("enable_lora") or settings.get("lora_paths"))


def draft_tags(settings: Settings) -> dict[str, Any]:
    """The fields that tell a draft call from the tail's own, to its scheduler and its metrics."""
    if settings.get("enable_priority_scheduling"):  # its metrics then have a priority label
        reversed_order = settings.get("schedule_low_priority_values_first")
        return {"priority": -DRAFT_PRIORITY if reversed_order else DRAFT_PRIORITY}
    if settings.get("abort_on_priority_when_disabled"):
        return {"log_metrics": False}
    return {"log_metrics": False, "priority": DRAFT_PRIORITY}


def hazards(settings: Settings) -> Iterator[str]:
    by_priority = settings.get("enable_priority_scheduling")
    if by_priority and not settings.get("disable_priority_preemption"):
        yield (
            "a draft can preempt a running request of its own users:"
            " add --disable-priority-preemption"
        )
    if settings.get("max_queued_requests") is not None:
        yield (
            "a draft can take the place of a user's request in its queue, and that user gets a 503:"
            " drop --max-queued-requests"
        )
    if settings.get("retraction_policy") == "priority":
        yield (
            "when its KV pool is full, it retracts its users' requests before any draft:"
            " drop --retraction-policy priority"
        )
    evicts_by_priority = settings.get("radix_eviction_policy") == "priority"
    if evicts_by_priority and draft_tags(settings).get("priority", 0) > 0:
        yield (
            "its prefix cache evicts its users' prefixes before those of stock draft calls:"
            " drop --radix-eviction-policy priority"
        )


def neutral_sampling(settings: Settings) -> dict[str, Any]:
    """Sampling parameters that undo the defaults which it gives its own users."""
    preferred = settings.get("preferred_sampling_params")
    names = preferred if isinstance(preferred, dict) else ()
    neutral: dict[str, Any] = {name: _NEUTRAL.get(name) for name in names}
    if settings.get("watermark_default_enabled") and not settings.get("watermark_enforce_all"):
        neutral["watermark"] = {"enabled": False}
    return neutral


def ranks(settings: Settings) -> int:
    """Under elastic expert parallelism a rank may leave, and a call to it ends the engine."""
    states = settings.get("internal_states")
    if settings.get("elastic_ep_backend") or not isinstance(states, list):
        return 1
    return min(max(len(states), 1), MAX_RANKS)


def slots(settings: Settings) -> int | None:
    match settings.get("internal_states"):
        case [{"effective_max_running_requests_per_dp": int(each)}, *others]:
            return positive(each * (1 + len(others)))
    return positive(settings.get("max_running_requests"))


def recurrent(settings: Settings) -> bool:
    return bool(settings.get("uses_mamba_radix_cache"))


def cache_step(settings: Settings) -> int:
    page = positive(settings.get("page_size")) or 1
    return lcm(page, CHECKPOINT_TOKENS) if recurrent(settings) else page


def relied_on(settings: Settings) -> list[object]:
    """A restart that changes any of this calls for a new probe."""
    names = "model_path", "tokenizer_path", "max_req_input_len", "max_total_num_tokens"
    readers = draft_tags, neutral_sampling, ranks, slots, cache_step
    return [
        *(settings.get(name) for name in (*names, "disable_radix_cache")),
        *(reader(settings) for reader in readers),
        *hazards(settings),
    ]
