"""One step of the target: the whole batch and its drafts in one forward pass, on CPU or GPU.

A step is launched without reading the one before it. Its last tokens come through SGLang's relay
on the device, and the drafts are lined up against them there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from ..target.drafts import Checked, Ints
from ..verify import Accepted
from ..verify.layout import Layout
from ..verify.line_up import Chains, line_up, padded_runs
from ..verify.sampler import Sampler
from ..verify.transfer import HostCopy, record_event
from .forward import Forward
from .grammar import GrammarMasks
from .logprobs import add_logprobs
from .slots import Members
from .verifier import Launched, Verifier


class SpectreWorker(Verifier, BaseSpecWorker):  # type: ignore[misc]
    draft_worker = None

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        BaseSpecWorker.__init__(self)
        Verifier.__init__(self, target_worker)
        self.verifier = self
        self.widest = self.speculative_num_draft_tokens = get_spec().speculative_num_draft_tokens
        self._forward = Forward(target_worker)
        self.graphs = self._forward.graphs

    def init_cuda_graphs(self) -> None:
        """SGLang calls it once the pools and its own graphs are made."""
        self.make_slots()
        self._forward.capture()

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
        elif batch.forward_mode.is_idle():
            result = self._idle(batch)
        else:
            result = self._prefill(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def blocks_behind(self, step: Launched) -> bool:
        """Whether the attention back end needs lengths that only this step's result gives."""
        return step.layout.width > 1 and self._forward.needs_host_lengths(step.layout.width)

    def _prefill(self, batch: Any) -> Any:
        self._begin_prefill(batch)
        forwarded = self._target_worker.forward_batch_generation(batch, is_verify=True)
        accepted = self._first_tokens(batch, forwarded.logits_output)
        result = self._result(forwarded, accepted, batch.seq_lens.clone())
        self._prefill_launched(batch, result)
        return result

    def _idle(self, batch: Any) -> Any:
        """Under DP attention: this group's part in a step of the others."""
        forwarded = self._forward.idle(
            batch, None if batch.is_extend_in_batch else self.agreed_width
        )
        nothing = Accepted(counts=batch.seq_lens.int(), tokens=batch.input_ids.view(0, 1))
        return self._result(forwarded, nothing, batch.seq_lens)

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
        if batch.return_logprob:
            add_logprobs(batch, forwarded.logits_output, layout, accepted)
        self._forward.commit(batch, layout, accepted.counts)

        self._slots.seq_lens[members.slots] += 1
        result = self._result(forwarded, accepted, seq_lens + accepted.counts)
        checked = partial(_checked, HostCopy(chains.lengths)) if layout.width > 1 else None
        self.in_flight.append(Launched(result, members, layout, record_event(self.device), checked))
        return result

    def _chains(self, batch: Any, members: Members, positions: Any) -> tuple[Layout, Chains]:
        """Chooses the step's width on the host, and its tokens on the device."""
        count = len(members.slots)
        last_runs = batch.spec_info.accept_tokens.view(count, -1)
        plan = self.plan.for_batch(members.slots) if self.plan else None
        wanted = 1 + int(plan.expected.max()) if plan else 1
        longest = int(self._slots.seq_lens[members.slots].max()) + plan.lag if plan else 0
        width = self.agreed_width or self._forward.padded_width(batch, wanted, longest)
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

    def _result(self, forwarded: Any, accepted: Accepted, seq_lens: torch.Tensor) -> Any:
        widest, width = self.widest, accepted.tokens.shape[1]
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


def _checked(lengths: HostCopy, *_: Ints) -> Checked:
    return Checked(lengths.wait() - 1)
