"""The forward pass of a decode step: its width, its attention metadata and its recurrent state."""

from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec, get_lora
from sglang.srt.speculative import spec_utils

from ..verify.layout import Layout
from . import chain, graphs, widths


class Forward:
    def __init__(self, target_worker: Any) -> None:
        self._target_worker, self.model_runner = target_worker, target_worker.model_runner
        config = self.model_runner.model_config
        self.graphs = graphs.of(self.model_runner)
        self._context_length: int = config.context_len
        self._recurrent = mambaish_config(config) is not None
        self._masked = chain.needs_mask()
        self._stock_decode = widths.stock_decode()
        # SGLang's LoRA, multimodal positions and recurrent state take one width for all sequences.
        needs_padding = get_lora().enable_lora or config.model_is_mrope or self._recurrent
        self._ragged = widths.any_width() and not needs_padding
        self._host_lengths: dict[int, bool] = {}

    def capture(self) -> None:
        runner = self.model_runner
        self.graphs.capture()
        for width in self.graphs.widths:
            with self.graphs.using(width):
                masked = self._masked and width > 1
                self._host_lengths[width] = bool(runner.attn_backend.needs_cpu_seq_lens or masked)

    def padded_width(self, batch: Any, rows: int, longest: int) -> int | None:
        """The width of a step whose longest sequence wants `rows`; None if it needs no padding."""
        # SGLang reads hidden states as if all sequences were equally wide.
        if self._ragged and not batch.return_hidden_states:
            return None
        return self.graphs.fitting_width(len(batch.reqs), rows, longest)

    def needs_host_lengths(self, width: int) -> bool:
        """Whether `run` needs an exact `batch.seq_lens_cpu` at this width."""
        return self._host_lengths[width]

    def run(self, batch: Any, layout: Layout, tokens: torch.Tensor) -> Any:
        """Launches the model on these rows. `batch.seq_lens` counts the tokens that have KV."""
        batch.input_ids = tokens
        spec_utils.prepare_mamba_track_for_verify(batch)
        if self._decodes(layout):
            return self._decode(batch)
        return self._verify(batch, layout)

    def idle(self, batch: Any, width: int | None) -> Any:
        """Launches the model on no rows, beside decode steps of this width, or else prefills."""
        if width is None or (width == 1 and self._stock_decode):
            return self._target_worker.forward_batch_generation(batch, is_verify=True)
        batch.spec_info = chain.IdleInput(batch.input_ids, batch.seq_lens, width)
        with self.graphs.using(width):
            return self._target_worker.forward_batch_generation(batch, is_verify=True)

    def commit(self, batch: Any, layout: Layout, counts: torch.Tensor) -> None:
        """Keeps each sequence's recurrent state as it was after its first `counts` rows."""
        if self._recurrent and not self._decodes(layout):
            kept = layout.depths.view(-1, layout.width) < counts[:, None]
            rows = torch.where(kept, layout.grid(), -1).int()
            with self.graphs.using(layout.width):
                spec_utils.commit_mamba_states_after_verify(
                    self._target_worker, batch, counts, rows, layout.width
                )
        batch.forward_mode = ForwardMode.DECODE

    def _decodes(self, layout: Layout) -> bool:
        return layout.width == 1 and self._stock_decode

    def _decode(self, batch: Any) -> Any:
        """Stock's step, whose lengths count the new token too."""
        before = batch.seq_lens, batch.seq_lens_cpu, batch.seq_lens_sum, batch.spec_info
        table = batch.req_to_token_pool.req_to_token
        batch.out_cache_loc = table[batch.req_pool_indices, batch.seq_lens].long()
        lengths = batch.seq_lens + 1
        if get_exec().mamba.enable_mamba_extra_buffer:
            interval = spec_utils.mamba_track_grid(batch.tree_cache.page_size)
            # A request that has finished has no slot for its checkpoint.
            batch.mamba_track_mask = (lengths % interval == 0) & (batch.mamba_track_indices >= 0)
        # Under overlap a request runs once more after its end, which a draft may have passed.
        batch.seq_lens = lengths.clamp_(max=self._context_length)
        if batch.seq_lens_cpu is not None:
            batch.seq_lens_cpu = (batch.seq_lens_cpu + 1).clamp_(max=self._context_length)
        batch.seq_lens_sum = batch.spec_info = None
        try:
            return self._target_worker.forward_batch_generation(batch, is_verify=True)
        finally:
            batch.seq_lens, batch.seq_lens_cpu, batch.seq_lens_sum, batch.spec_info = before

    def _verify(self, batch: Any, layout: Layout) -> Any:
        positions = batch.seq_lens.index_select(0, layout.owners).add_(layout.depths)
        requests = batch.req_pool_indices.index_select(0, layout.owners)
        batch.out_cache_loc = batch.req_to_token_pool.req_to_token[requests, positions].long()
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        positions.clamp_(max=self._context_length - 1)  # padding can run past the last position
        info = chain.ChainInput(batch.input_ids, positions, layout.width)
        info.lengths = layout.spans_tensor
        if self._masked:
            info.custom_mask = chain.causal_mask(batch.seq_lens_cpu, layout.width, positions.device)
        batch.spec_info = info
        with self.graphs.using(layout.width):
            return self._target_worker.forward_batch_generation(batch, is_verify=True)
