"""The forward pass of a decode step: its width, its attention metadata and its recurrent state."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from ..verify.layout import Layout
from . import widths


class Forward:
    def __init__(self, target_worker: Any) -> None:
        self._target_worker, self.model_runner = target_worker, target_worker.model_runner
        self._widths = widths.Widths(self.model_runner)

    def capture(self) -> None:
        self._widths.capture()

    def padded_width(self, batch: Any, rows: int) -> int | None:
        """The width of a step whose longest sequence wants `rows`; None if it needs no padding."""
        # SGLang reads hidden states as if all sequences were equally wide.
        if self._widths.ragged and not batch.return_hidden_states:
            return None
        return self._widths.at_least(rows)

    def run(self, batch: Any, layout: Layout, tokens: torch.Tensor) -> Any:
        """Launches the model on these rows. `batch.seq_lens` counts the tokens that have KV."""
        positions = batch.seq_lens[layout.owners] + layout.depths
        table = batch.req_to_token_pool.req_to_token
        batch.out_cache_loc = table[batch.req_pool_indices[layout.owners], positions].long()
        batch.forward_mode, batch.input_ids = ForwardMode.TARGET_VERIFY, tokens
        spec_utils.prepare_mamba_track_for_verify(batch)
        batch.spec_info = self._verify_input(batch, layout, positions)
        with self._widths.using(layout.width):
            return self._target_worker.forward_batch_generation(batch, is_verify=True)

    def commit(self, batch: Any, layout: Layout, counts: torch.Tensor) -> None:
        """Keeps each sequence's recurrent state as it was after its first `counts` rows."""
        if layout.padded:
            kept = layout.depths.view(-1, layout.width) < counts[:, None]
            rows = torch.where(kept, layout.grid(), -1).int()
            with self._widths.using(layout.width):
                spec_utils.commit_mamba_states_after_verify(
                    self._target_worker, batch, counts, rows, layout.width
                )
        batch.forward_mode = ForwardMode.DECODE

    def _verify_input(self, batch: Any, layout: Layout, positions: torch.Tensor) -> Any:
        # Padding can run past the model's last position.
        positions = positions.clamp(max=self.model_runner.model_config.context_len - 1)
        info = NgramVerifyInput(
            batch.input_ids, positions.new_empty(0), positions, draft_token_num=layout.width
        )
        info.lengths = layout.spans_tensor
        if not widths.any_width():
            info.custom_mask = layout.causal_mask(batch.seq_lens_cpu)
            # The drafts as trees, which Mamba's kernels walk: one child each, and no siblings.
            depths = layout.depths.view(-1, layout.width)
            info.retrieve_index = layout.grid()
            info.retrieve_next_token = torch.where(depths + 1 < layout.width, depths + 1, -1)
            info.retrieve_next_sibling = torch.full_like(depths, -1)
        return info
