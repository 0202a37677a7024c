"""Corrects the places where vLLM takes every decode step to have the largest width."""

from collections.abc import Callable
from typing import Any

from ..widths import Widths


def sort_batch(
    sort: Callable[..., Any], tokens: dict[str, int], drafts: dict[str, list[int]], widest: int
) -> Any:
    """Requests of the step's own width come first, since attention takes only those as decodes."""
    return sort(tokens, drafts, 1 + max(map(len, drafts.values())) if drafts else widest)


def warm_up(
    widths: Widths, warm: Callable[..., None], runner: Any, *args: Any, **more: Any
) -> None:
    """With no more rows of logits than without the plugin: the KV cache is sized by now."""
    scheduler_config = runner.scheduler_config
    requests = scheduler_config.max_num_seqs
    fewer = max(2, requests * widths.narrowest // widths.widest)
    scheduler_config.max_num_seqs = min(requests, fewer)
    warm(runner, *args, **more)
    scheduler_config.max_num_seqs = requests


def idle_step(widths: Widths, step: Callable[[Any], None], worker: Any) -> None:
    """Data-parallel engines take a full graph only if all of them step at one width."""
    runner = worker.model_runner
    runner.decode_query_len = widths.narrowest
    step(worker)
    runner.decode_query_len = widths.widest
