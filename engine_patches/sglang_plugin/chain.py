"""What the attention back ends are told about a step whose drafts are chains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_info import SpecInputType

from ..sglang_support import MASKED_BACKENDS
from . import widths


@dataclass
class ChainInput(DFlashVerifyInput):  # type: ignore[misc]
    """DFLASH's input, which needs no mask and no tree, under NGRAM's type.

    The type tells the back ends that the host's lengths leave out the step's own rows.
    """

    capture_hidden_mode: Any = CaptureHiddenMode.NULL
    lengths: torch.Tensor | None = None  # each sequence's rows, for the CPU platform

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spec_input_type = SpecInputType.NGRAM_VERIFY


class IdleInput(ChainInput):
    """For a group that has no sequence in a step with drafts, under DP attention."""

    def __setattr__(self, name: str, value: Any) -> None:
        # SGLang hands an idle batch a mask before a replay, but our graphs are captured with none.
        super().__setattr__(name, None if name == "custom_mask" else value)


def unpad(original: Callable[..., None], forward_batch: Any, output: Any) -> None:
    """SGLang expects hidden states from an idle pass that has a speculative input."""
    if isinstance(forward_batch.spec_info, IdleInput):
        forward_batch.spec_info = None
    original(forward_batch, output)


def needs_mask() -> bool:
    return widths.verify_backend() in MASKED_BACKENDS


def causal_mask(cached: torch.Tensor, width: int, device: torch.device) -> torch.Tensor:
    """Each sequence's [width, cached + width] mask, flat, one after another.

    `cached` is on the host.
    """
    columns = cached + width
    ends = (columns * width).cumsum(0)
    row, column = torch.triu_indices(width, width, offset=1)
    hidden = (ends - columns * width + cached)[:, None] + row * columns[:, None] + column
    mask = torch.ones(int(ends[-1]), dtype=torch.bool, device=device)
    return mask.index_fill_(0, hidden.flatten().to(device, non_blocking=True), False)


def input_for_capture(original: Callable[..., Any], graph_runner: Any, rows: int) -> Any:
    """A graph is captured with the kind of input that it is replayed with."""
    if original(graph_runner, rows) is None:
        return None
    mask = graph_runner.buffers.custom_mask if needs_mask() else None
    return ChainInput(None, None, graph_runner.captured_req_width, custom_mask=mask)


def plan_as_prefill(
    update: Callable[..., None],
    updater: Any,
    requests: torch.Tensor,
    lengths: torch.Tensor,
    host_lengths: torch.Tensor,
    total: int,
    *rest: Any,
    **options: Any,
) -> None:
    """Has FlashInfer plan a sliding-window model's chain as it plans a chunk of a prompt.

    Its plan for verify steps reads the first tokens, not the last, and has no window mask.
    """
    if isinstance(chain := options.get("spec_info"), ChainInput):
        width = chain.draft_token_num
        options.update(spec_info=None, prefix_lens=lengths)
        total += width * len(lengths)
        lengths, host_lengths = lengths + width, host_lengths + width
    update(updater, requests, lengths, host_lengths, total, *rest, **options)


def attend_as_decode(
    attend: Callable[..., Any], triton: Any, q: Any, k: Any, v: Any, *args: Any, **options: Any
) -> Any:
    """Gives a chain's rows the sliding window of Triton's decode kernel.

    That is one token shorter than the prefill kernel's, so a draft would change the answer.
    """
    layer, forward_batch = args[:2]
    window = layer.sliding_window_size
    if window is None or window < 0 or not isinstance(forward_batch.spec_info, ChainInput):
        return attend(triton, q, k, v, *args, **options)
    layer.sliding_window_size = triton.sliding_window_size - 1
    try:
        return attend(triton, q, k, v, *args, **options)
    finally:
        layer.sliding_window_size = window
