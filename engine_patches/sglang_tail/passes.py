"""Forward passes for draft streams, on the scheduler's own model worker but outside its batches."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from .streams import Stream

Choice = tuple[int, float]  # the likeliest next token, and its probability
Run = tuple[Stream, list[int]]  # tokens to put through the model, from the stream's `read` on


class Passes:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.max_rows: int = scheduler.req_to_token_pool.size  # attention's buffers hold no more

    def decode(self, runs: Sequence[Run], wanted: Sequence[int]) -> list[Choice]:
        """The choices at the wanted rows. Every token is a sequence of a decode batch.

        A stream's rows share its KV, and each layer stores all rows' KV before it attends, so a
        row sees those before it. A few new tokens thus need no prefill, and on a GPU take the
        graphs that were captured for decoding.
        """
        reqs = [stream.req for stream, tokens in runs for _ in tokens]
        lengths = [stream.read + 1 + i for stream, tokens in runs for i in range(len(tokens))]
        return self._forward(self._batch(ForwardMode.DECODE, reqs, lengths, runs), wanted)

    def prefill(self, runs: Sequence[Run]) -> list[Choice]:
        """The choice at the end of each run."""
        lengths = [stream.read + len(tokens) for stream, tokens in runs]
        for (stream, _), length in zip(runs, lengths, strict=True):
            req = stream.req
            req.origin_input_ids = req.full_untruncated_fill_ids = stream.tokens[:length]
            req.prefix_len, req.extend_end = stream.read, length
        batch = self._batch(ForwardMode.EXTEND, [stream.req for stream, _ in runs], lengths, runs)
        batch.prefix_lens = [stream.read for stream, _ in runs]
        batch.extend_lens = [len(tokens) for _, tokens in runs]
        batch.extend_logprob_start_lens = list(batch.extend_lens)
        batch.extend_num_tokens = sum(batch.extend_lens)
        return self._forward(batch, range(len(runs)))

    def _batch(self, mode: Any, reqs: list[Any], lengths: list[int], runs: Sequence[Run]) -> Any:
        scheduler = self._scheduler
        table, device = scheduler.req_to_token_pool, scheduler.req_to_token_pool.device
        batch = ScheduleBatch.init_new(
            reqs,
            table,
            scheduler.token_to_kv_pool_allocator,
            scheduler.tree_cache,
            scheduler.model_config,
            False,
            scheduler.spec_algorithm,
        )
        cells = [
            (stream.req.kv.req_pool_idx, stream.read + offset, token)
            for stream, tokens in runs
            for offset, token in enumerate(tokens)
        ]
        slots, positions, batch.input_ids = torch.tensor([*zip(*cells, strict=True)], device=device)
        batch.out_cache_loc = table.req_to_token[slots, positions].long()
        sequences = torch.tensor([[req.kv.req_pool_idx for req in reqs], lengths])
        batch.req_pool_indices_cpu, batch.seq_lens_cpu = sequences
        batch.req_pool_indices, batch.seq_lens = sequences.to(device)
        batch.orig_seq_lens, batch.seq_lens_sum = batch.seq_lens.int(), sum(lengths)
        batch.forward_mode, batch.multimodal_inputs = mode, [None] * len(reqs)
        return batch

    def _forward(self, batch: Any, wanted: Sequence[int]) -> list[Choice]:
        scheduler = self._scheduler
        if scheduler.enable_overlap:  # a native step in flight uses the same buffers
            scheduler.device_module.synchronize()
        result = scheduler.tp_worker.forward_batch_generation(batch, is_verify=True)
        if scheduler.enable_overlap:  # or the next native step could take this pass's event
            scheduler._apply_war_barrier()
        logits = result.logits_output.next_token_logits
        if len(wanted) < len(logits):
            logits = logits[list(wanted)]
        chances, tokens = logits.float().softmax(-1).max(-1)
        return list(zip(tokens.tolist(), chances.nan_to_num().tolist(), strict=True))
