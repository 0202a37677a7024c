"""The widths that a step can have, and for each its attention back end and CUDA graphs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_context, get_device, get_lora, get_spec

logger = logging.getLogger(__name__)

# Beside the widest. Each costs a set of graphs: start-up time and GPU memory.
NARROW_WIDTHS = (1, 3, 5)


def any_width() -> bool:
    """The CPU platform has no graphs, and its attention takes any length for any sequence."""
    return bool(get_device().device == "cpu")


def verify_widths(model_config: Any) -> tuple[int, ...]:
    widest: int = get_spec().speculative_num_draft_tokens
    if any_width():
        return tuple(range(1, widest + 1))
    if get_lora().enable_lora or mambaish_config(model_config) is not None:
        return (widest,)  # their graph buffers are laid out for one width
    return (*(width for width in NARROW_WIDTHS if width < widest), widest)


class Widths:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._widths = verify_widths(runner.model_config)
        self._narrow: dict[int, tuple[Any, Any]] = {}
        # SGLang's LoRA, multimodal positions and recurrent state take one width for all sequences.
        needs_padding = bool(get_lora().enable_lora or runner.model_config.model_is_mrope)
        needs_padding |= mambaish_config(runner.model_config) is not None
        self.ragged = any_width() and not needs_padding

    def at_least(self, rows: int) -> int:
        return next(width for width in self._widths if width >= rows)

    def capture(self) -> None:
        """SGLang has set up the widest. GPU back ends read the width once, when they are made."""
        if any_width():
            return
        runner, widest = self._runner, self._widths[-1]
        new_workspace = runner.init_new_workspace
        try:
            for width in self._widths[:-1]:
                logger.info("SPECTRE prepares steps of width %d", width)
                _publish_width(width)
                backend = runner._get_attention_backend(init_new_workspace=True)
                graphs = None
                if (widest_graphs := runner.decode_cuda_graph_runner) is not None:
                    graphs = type(widest_graphs)(
                        runner,
                        attn_backend=backend,
                        speculative_num_steps=width - 1,
                        speculative_num_draft_tokens=width,
                    )
                self._narrow[width] = backend, graphs
        finally:
            runner.init_new_workspace = new_workspace
            _publish_width(widest)

    @contextmanager
    def using(self, width: int) -> Iterator[None]:
        runner = self._runner
        usual = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._narrow.get(width, usual)
        try:
            yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = usual


def _publish_width(width: int) -> None:
    get_context().override(
        "spectre.capture", speculative_num_steps=width - 1, speculative_num_draft_tokens=width
    )
