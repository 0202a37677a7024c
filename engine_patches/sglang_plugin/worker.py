"""One step of the target: the whole batch and its drafts in one forward pass, on CPU or GPU."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_device, get_schedule, get_spec
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from ..protocol import Step
from ..verify import Accepted
from ..verify.layout import Layout
from . import ipc, sampling
from .forward import Forward
from .grammar import GrammarMasks
from .scheduling import Receiver
from .sequence import Sequence, begin, sequence_of


class Launched(NamedTuple):
    """A step whose tokens the host has not read yet."""

    sequences: list[Sequence | None]  # None: a prefill chunk that is not its prompt's last
    layout: Layout
    accepted: Accepted
    started: float | None  # None: a prefill


class SpectreWorker(BaseSpecWorker):  # type: ignore[misc]
    draft_worker = None
    observer: Receiver

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self._target_worker, self.model_runner = target_worker, target_worker.model_runner
        config = self.model_runner.model_config
        if config.is_encoder_decoder or not config.is_generation:
            raise ValueError("SPECTRE does not work with encoder-decoder or embedding models")
        self.device = get_device().device
        self.speculative_num_draft_tokens: int = get_spec().speculative_num_draft_tokens
        self.plan: dict[str, tuple[int, tuple[int, ...]]] = {}
        self._overlap = not get_schedule().disable_overlap_schedule
        self._forward = Forward(target_worker)
        self._launched: Launched | None = None
        self._prefills = 0

    def init_cuda_graphs(self) -> None:
        if self.model_runner.ngram_embedding_manager.enabled:
            raise ValueError("SPECTRE does not work with models that have n-gram embeddings")
        self._forward.capture()

    def take_plan(self, plan: ipc.Plan) -> None:
        self.plan = plan.drafts

    def forward_batch_generation(
        self,
        batch: Any,
        on_publish: Callable[[torch.Tensor], None] | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        stream = torch.get_device_module(self.device).current_stream()
        spec_utils.record_stream_for_v2_verify(batch, None, stream)
        self.settle()
        if batch.forward_mode.is_decode():
            result, accepted = self._verify(batch)
            lengths = batch.seq_lens + accepted.counts
        else:
            result, accepted = self._prefill(batch)
            lengths = batch.seq_lens.clone()
        if on_publish is not None:
            on_publish(lengths)
        if not self._overlap:
            self.settle()  # the drafter starts while SGLang is still streaming these tokens

        widest, width = self.speculative_num_draft_tokens, accepted.tokens.shape[1]
        return GenerationBatchResult(
            logits_output=result.logits_output,
            can_run_cuda_graph=result.can_run_cuda_graph,
            expert_distribution_metrics=result.expert_distribution_metrics,
            routed_experts_output=result.routed_experts_output,
            indexer_topk_output=result.indexer_topk_output,
            next_token_ids=accepted.tokens.flatten(),
            accept_lens=accepted.counts,
            new_seq_lens=lengths,
            speculative_num_draft_tokens=widest,
            speculative_output_stride=width,
            next_draft_input=NgramVerifyInput(
                draft_token_num=widest,
                new_seq_lens=lengths,
                accept_tokens=torch.nn.functional.pad(
                    accepted.tokens, (0, widest - width)
                ).flatten(),
                accept_lens=accepted.counts,
            ),
        )

    def settle(self) -> None:
        """Reads the last step's tokens. On a GPU this waits for that step."""
        launched, self._launched = self._launched, None
        if launched is None:
            return
        layout, accepted = launched.layout, launched.accepted
        columns = accepted.tokens.tolist(), accepted.counts.tolist(), layout.drafts
        runs = []
        for sequence, tokens, count, draft in zip(launched.sequences, *columns, strict=True):
            if sequence is not None:
                sequence.output.extend(tokens[:count])
                runs.append((sequence, tokens[:count], len(draft)))
        step = None
        if launched.started is not None:
            step = Step(time.monotonic() - launched.started, len(runs), layout.width, layout.rows)
        self.observer.committed(runs, step)

    def _prefill(self, batch: Any) -> tuple[Any, Accepted]:
        """The first token is drawn like the others, so that one seed covers the whole answer."""
        self._prefills += 1
        entropy = self._target_worker.random_seed, self._prefills
        sequences = [begin(req, entropy) for req in batch.reqs]
        if batch.is_prefill_only:
            result = self._target_worker.forward_batch_generation(batch)
            tokens = result.next_token_ids.int()
            return result, Accepted(counts=torch.ones_like(tokens), tokens=tokens[:, None])
        self.observer.opened(batch.reqs)
        result = self._target_worker.forward_batch_generation(batch, is_verify=True)
        layout = Layout([()] * len(sequences), self.device)
        output = result.logits_output
        unused = layout.tokens([0] * len(sequences))
        accepted = sampling.choose(batch, output, layout, unused, self._grammars(batch, 1))
        if batch.return_logprob:
            output.next_token_logprobs = output.next_token_logprobs.flatten()
        complete = [
            sequence if req.extend_end == len(req.full_untruncated_fill_ids) else None
            for req, sequence in zip(batch.reqs, sequences, strict=True)
        ]
        self._launched = Launched(complete, layout, accepted, None)
        return result, accepted

    def _verify(self, batch: Any) -> tuple[Any, Accepted]:
        started = time.monotonic()
        sequences = [sequence_of(req) for req in batch.reqs]
        drafts, grammars = self._drafts(batch)
        padded_to = self._forward.padded_width(batch, 1 + max(map(len, drafts)))
        if padded_to:
            drafts = [draft[: padded_to - 1] for draft in drafts]
        layout = Layout(drafts, self.device, padded_to)
        tokens = layout.tokens([sequence.output[-1] for sequence in sequences])

        result = self._forward.run(batch, layout, tokens)
        accepted = sampling.choose(batch, result.logits_output, layout, tokens, grammars)
        self._forward.commit(batch, layout, accepted.counts)
        self._launched = Launched([*sequences], layout, accepted, started)
        return result, accepted

    def _drafts(self, batch: Any) -> tuple[list[tuple[int, ...]], GrammarMasks | None]:
        drafts = []
        for req in batch.reqs:
            position, tokens = self.plan.get(req.rid, (0, ()))
            drafts.append(tokens if position == len(sequence_of(req).output) else ())
        if grammars := self._grammars(batch, 1 + max(map(len, drafts))):
            try:
                drafts = [grammars.follow(index, draft) for index, draft in enumerate(drafts)]
            except Exception as error:  # all ranks have the same grammars and drafts, so all raise
                self.observer.fail(error)
                drafts = [()] * len(drafts)
        return drafts, grammars

    def _grammars(self, batch: Any, width: int) -> GrammarMasks | None:
        if not batch.has_grammar:
            return None
        return GrammarMasks(batch.reqs, width, batch.sampling_info.vocab_size, self.device)
