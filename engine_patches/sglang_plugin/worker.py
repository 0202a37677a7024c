"""One step of the target: the whole batch and its drafts in one forward pass, on CPU or GPU.

A step is launched without reading the one before it. Its last tokens come through SGLang's relay
on the device, and the drafts are lined up against them there.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.sampler import apply_custom_logit_processor
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_device, get_spec
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from ..target.drafts import Plan
from ..verify import Accepted
from ..verify.layout import Layout
from ..verify.line_up import Chains, line_up, padded_runs
from ..verify.sampler import Sampler
from ..verify.transfer import HostCopy, record_event
from . import requests
from .forward import Forward
from .grammar import GrammarMasks
from .logprobs import add_logprobs
from .scheduling import SchedulerHook
from .slots import Members, Slots


@dataclass(slots=True)
class Launched:
    """A step whose tokens the host has not read yet."""

    result: Any  # SGLang copies its tokens to pinned memory, and records `copy_done`
    members: Members
    layout: Layout
    done: Any  # an event
    lengths: HostCopy | None = None  # the rows that each sequence used; None: one
    complete: NDArray[np.bool_] | None = None  # for a prefill: the prompts that it finishes


class SpectreWorker(BaseSpecWorker):  # type: ignore[misc]
    draft_worker = None
    hook: SchedulerHook

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self._target_worker, self.model_runner = target_worker, target_worker.model_runner
        config = self.model_runner.model_config
        if config.is_encoder_decoder or not config.is_generation:
            raise ValueError("SPECTRE does not work with encoder-decoder or embedding models")
        self.device = get_device().device
        self.speculative_num_draft_tokens: int = get_spec().speculative_num_draft_tokens
        self.plan: Plan | None = None
        self.in_flight: deque[Launched] = deque()  # one at a launch, and two just after it
        self._forward = Forward(target_worker)
        self.width_limit = self._forward.width_limit
        self._prefills = 0

    def init_cuda_graphs(self) -> None:
        """SGLang calls it once the pools and its own graphs are made."""
        runner = self.model_runner
        if runner.ngram_embedding_manager.enabled:
            raise ValueError("SPECTRE does not work with models that have n-gram embeddings")
        self._forward.capture()
        count = len(runner.req_to_token_pool.req_to_token)
        self._slots = Slots(count, runner.model_config.vocab_size, self.device)

    def forward_batch_generation(
        self,
        batch: Any,
        on_publish: Callable[[torch.Tensor], None] | None = None,
        grammar_barrier: Callable[[], None] | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        stream = torch.get_device_module(self.device).current_stream()
        spec_utils.record_stream_for_v2_verify(batch, None, stream)
        if batch.forward_mode.is_decode():
            result = self._decode(batch, grammar_barrier)
        else:
            result = self._prefill(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def settle(self) -> None:
        """Waits for the oldest step in flight, and reports its tokens."""
        step = self.in_flight.popleft()
        step.result.copy_done.synchronize()
        timing = self.hook.ended(step)
        if step.layout.width == 1 and not self.hook.tracking:
            return
        slots = step.members.slots
        counts = step.result.accept_lens.numpy()
        tokens = step.result.next_token_ids.numpy().reshape(len(slots), -1)
        verified = step.lengths.wait() - 1 if step.lengths else np.zeros_like(counts)
        kept = self._slots.unchanged(step.members)
        if step.complete is not None:
            kept &= step.complete
        if np.count_nonzero(kept) < len(kept):
            slots, tokens, counts, verified = (
                slots[kept],
                tokens[kept],
                counts[kept],
                verified[kept],
            )
        self._slots.seq_lens[slots] += counts - 1
        if self.hook.tracking:
            self.hook.committed(slots, tokens, counts, verified, timing)

    def is_decoding(self, slot: int) -> bool:
        """Whether a decode step in flight writes the KV of this slot's last token."""
        return any(step.complete is None and slot in step.members.slots for step in self.in_flight)

    def blocks_behind(self, step: Launched) -> bool:
        """Whether the attention back end needs lengths that only this step's result gives."""
        return step.layout.width > 1 and self._forward.needs_host_lengths(step.layout.width)

    def _prefill(self, batch: Any) -> Any:
        """The first token is drawn like the others, so that one seed covers the whole answer."""
        self._prefills += 1
        for req in batch.reqs:
            requests.set_constants(req, (self._target_worker.random_seed, self._prefills))
        slots = batch.req_pool_indices_cpu.numpy()
        self._slots.begin(batch.reqs, slots, batch.seq_lens_cpu.numpy())
        members, layout = self._slots.members(batch), Layout.padded_to(1, len(slots), self.device)
        self.hook.opened(batch.reqs)
        forwarded = self._target_worker.forward_batch_generation(batch, is_verify=True)
        chains = Chains(layout.depths[:, None], layout.full_lengths)  # no draft, so not read
        positions = batch.seq_lens + members.position_offsets - 1
        sampler = Sampler(members.settings, self._slots.settings.counts, layout, positions)
        masks = GrammarMasks(batch.reqs, chains) if batch.has_grammar else None
        logits = forwarded.logits_output
        accepted, _ = self._sample(batch, logits, sampler, chains, masks)
        if batch.return_logprob:
            logits.next_token_logprobs = logits.next_token_logprobs.flatten()
        result = self._result(forwarded, accepted, batch.seq_lens.clone())
        complete = [req.extend_end == len(req.full_untruncated_fill_ids) for req in batch.reqs]
        done = record_event(self.device)
        self.in_flight.append(Launched(result, members, layout, done, complete=np.array(complete)))
        return result

    def _decode(self, batch: Any, grammar_barrier: Callable[[], None] | None) -> Any:
        members = self._slots.members(batch)
        positions = batch.seq_lens + members.position_offsets
        layout, chains = self._chains(batch, members, positions)
        masks = GrammarMasks(batch.reqs, chains) if batch.has_grammar else None
        self._give_host_lengths(batch, members, layout.width)
        seq_lens = batch.seq_lens
        forwarded = self._forward.run(batch, layout, layout.flatten(chains.tokens))
        self.hook.launched()
        if masks and grammar_barrier:  # the step before is read while this one runs
            self._settle_all()
            grammar_barrier()
        sampler = Sampler(members.settings, self._slots.settings.counts, layout, positions)
        accepted, chains = self._sample(batch, forwarded.logits_output, sampler, chains, masks)
        self._forward.commit(batch, layout, accepted.counts)

        self._slots.seq_lens[members.slots] += 1
        result = self._result(forwarded, accepted, seq_lens + accepted.counts)
        lengths = HostCopy(chains.lengths) if layout.width > 1 else None
        self.in_flight.append(Launched(result, members, layout, record_event(self.device), lengths))
        return result

    def _chains(self, batch: Any, members: Members, positions: Any) -> tuple[Layout, Chains]:
        """Chooses the step's width on the host, and its tokens on the device."""
        count = len(members.slots)
        last_runs = batch.spec_info.accept_tokens.view(count, -1)
        plan = self.plan.for_batch(members.slots) if self.plan else None
        wanted = 1 + int(plan.expected.max()) if plan else 1
        longest = int(self._slots.seq_lens[members.slots].max()) + plan.lag if plan else 0
        width = self._forward.padded_width(batch, wanted, longest)
        if plan is None or wanted == 1 or width == 1:
            layout = Layout.padded_to(width or 1, count, self.device)
            ones = Layout.padded_to(1, count, self.device).full_lengths
            return layout, Chains(last_runs[:, -layout.width :].flip(1), ones)
        if width or plan.lag:
            layout = Layout.padded_to(width or wanted, count, self.device)
        else:  # the host knows every length, and attention takes any
            layout = Layout(1 + plan.expected, self.device)
        return layout, line_up(plan, layout.width, positions, last_runs)

    def _give_host_lengths(self, batch: Any, members: Members, width: int) -> None:
        """The host knows the lengths, unless the step in flight has drafts."""
        if any(step.layout.width > 1 for step in self.in_flight):
            if not self._forward.needs_host_lengths(width):
                return
            self._settle_all()
        seq_lens = self._slots.seq_lens[members.slots]
        batch.seq_lens_cpu, batch.seq_lens_sum = torch.from_numpy(seq_lens), int(seq_lens.sum())

    def _settle_all(self) -> None:
        while self.in_flight:
            self.settle()

    def _sample(
        self, batch: Any, output: Any, sampler: Sampler, chains: Chains, masks: GrammarMasks | None
    ) -> tuple[Accepted, Chains]:
        """`output` is SGLang's logits output. It gains the logprobs that were asked for."""
        logits, layout = output.next_token_logits, sampler.layout
        sampler.adjust(logits, chains)
        if masks:
            chains = masks.apply(logits, layout, self.hook.fail)
        if batch.sampling_info.has_custom_logit_processor:
            _apply_processors(logits, batch.sampling_info, layout)
        accepted = sampler.draw(logits, chains)
        if batch.return_logprob:
            add_logprobs(batch, output, layout, accepted)
        return accepted, chains

    def _result(self, forwarded: Any, accepted: Accepted, seq_lens: torch.Tensor) -> Any:
        widest, width = self.speculative_num_draft_tokens, accepted.tokens.shape[1]
        return GenerationBatchResult(
            logits_output=forwarded.logits_output,
            can_run_cuda_graph=forwarded.can_run_cuda_graph,
            expert_distribution_metrics=forwarded.expert_distribution_metrics,
            routed_experts_output=forwarded.routed_experts_output,
            indexer_topk_output=forwarded.indexer_topk_output,
            next_token_ids=accepted.tokens.flatten(),
            accept_lens=accepted.counts,
            new_seq_lens=seq_lens,
            speculative_num_draft_tokens=widest,
            speculative_output_stride=width,
            next_draft_input=NgramVerifyInput(
                draft_token_num=widest,
                new_seq_lens=seq_lens,
                accept_tokens=padded_runs(accepted, widest).contiguous().view(-1),
                accept_lens=accepted.counts,
            ),
        )


def _apply_processors(logits: torch.Tensor, info: Any, layout: Layout) -> None:
    """Requests with a custom logit processor have no drafts, so only first rows matter."""
    if layout.width == 1:
        apply_custom_logit_processor(logits, info)
    else:
        first_rows = logits[layout.starts_tensor]
        apply_custom_logit_processor(first_rows, info)
        logits[layout.starts_tensor] = first_rows
