"""Full CUDA graphs for each width. vLLM alone captures one, and runs other steps piecewise."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm.config.compilation import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport

from ..widths import Widths


class Graphs:
    def __init__(self, widths: Widths) -> None:
        self._widths = widths
        self._captured = widths.all

    def choose_mode(
        self,
        choose: Callable[..., Any],
        compilation_config: Any,
        support: AttentionCGSupport,
        backend: str,
        widest: int,
        **options: Any,
    ) -> Any:
        """As without the plugin, so a back end that captures only plain decoding keeps that."""
        if support.value < AttentionCGSupport.UNIFORM_BATCH.value:
            self._captured = (self._widths.narrowest,)
        return choose(compilation_config, support, backend, self._widths.narrowest, **options)

    def list_for_each_width(self, list_graphs: Callable[[Any], None], manager: Any) -> None:
        """Has vLLM list its graphs as for each width alone, and joins the lists."""
        if manager.decode_query_len != self._widths.widest:  # a drafter's own decode steps
            return list_graphs(manager)
        speculative_config = manager.vllm_config.speculative_config
        schedule = speculative_config.num_speculative_tokens_per_batch_size
        speculative_config.num_speculative_tokens_per_batch_size = None
        by_mode = defaultdict[Any, list[Any]](list)
        for width in self._captured:
            manager.decode_query_len = width
            list_graphs(manager)
            for mode, graphs in manager._capture_descs.items():
                by_mode[mode] += graphs
        manager.decode_query_len = self._widths.widest
        speculative_config.num_speculative_tokens_per_batch_size = schedule

        # The largest is captured first, so that the others reuse its memory.
        for mode, graphs in by_mode.items():
            manager._capture_descs[mode] = _distinct(graphs, lambda graph: -graph.num_tokens)
        # A step takes the first that fits, and a graph of no one width fits any.
        for size, graphs in manager._candidates.items():
            manager._candidates[size] = _distinct(
                graphs, lambda graph: graph.cg_mode != CUDAGraphMode.FULL
            )


def _distinct(graphs: list[Any], order: Callable[[Any], int]) -> list[Any]:
    return sorted(dict.fromkeys(graphs), key=order)
