"""Draws every row with vLLM's plain sampler, and keeps a draft token only if it is equal.

That sampler's noise is keyed by seed, position and token, so an answer is the one that vLLM gives
without speculation. vLLM's own rejection sampling keeps only the distribution.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ...verify.line_up import steps
from .. import support

# The methods that are replaced below. Naming them here has them checked at start.
_REPLACED = RejectionSampler._verify, RejectionSampler._get_logprobs_tensors


class KeepEqual(RejectionSampler):  # type: ignore[misc]
    """vLLM's class cuts the batch into chunks, and calls the last two methods for each in turn."""

    lengths: Tensor | None = None  # by the runner's index of a request: its chain, less padding

    @classmethod
    def in_place_of(cls, runner: Any, has_local: bool) -> "KeepEqual":
        own_sampler = type(runner.rejection_sampler) is not RejectionSampler
        support.refuse_sampler(own_sampler, runner.sampler.logits_processors, has_local)
        return cls(runner.sampler, runner.speculative_config, runner.device)

    def _verify_in_chunks(self, logits: Tensor, batch: Any, *args: Any) -> Any:
        # With `logprob_token_ids`, which vLLM's class leaves out.
        self._logprob_counts = self.sampler.get_logprobs_dims(batch.idx_mapping_np)
        return RejectionSampler._verify_in_chunks(self, logits, batch, *args)

    def _verify(
        self,
        logits: Tensor,
        draft_logits: Tensor | None,
        inputs: Tensor,
        positions: Tensor,
        starts: Tensor,
        requests: Tensor,
        requests_np: NDArray[np.intp],
        request_of_row: Tensor,
        depths: Tensor,
        seq_lens: NDArray[np.int32],
        acceptable: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`acceptable` is `inputs`, with -1 for placeholders and for what a grammar rules out."""
        drawn, processed = self.sampler.sample(
            logits,
            request_of_row,
            requests,
            requests_np,
            positions,
            inputs,
            depths,
            seq_lens,
            return_logprobs=self._logprob_counts is not None,
        )
        self._drawn, self._request_of_row = drawn, request_of_row
        rows = starts[:-1, None] + steps(self.num_speculative_steps + 1, logits.device)
        inside = rows[:, 1:] < starts[1:, None]
        rows.clamp_(max=len(drawn) - 1)
        tokens = drawn[rows]
        equal = inside & (tokens[:, :-1] == acceptable[rows[:, 1:]])
        counts = 1 + equal.cumprod(1).sum(1, dtype=torch.int32)
        if self.lengths is not None:
            counts = counts.minimum(self.lengths[requests])
        return processed, tokens, counts

    def _get_logprobs_tensors(
        self,
        tokens: Tensor,
        counts: Tensor,
        logits: Tensor,
        starts: Tensor,
        starts_np: NDArray[np.int32],
        most_logprobs: int,
    ) -> Any:
        if self._logprob_counts is None:
            return None
        top, named = self._logprob_counts
        return compute_topk_scores(
            logits,
            top,
            self._drawn,
            starts_np.tolist() if len(logits) > len(counts) else None,
            logprob_token_ids_state=self.sampler.logprob_token_ids_state,
            expanded_idx_mapping=self._request_of_row,
            max_per_req_token_ids=named,
            logits_mode=self.sampler.logprobs_mode.endswith("_logits"),
        )
