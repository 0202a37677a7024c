"""One step of a target that runs its own drafter: EAGLE, EAGLE3, NEXTN or STANDALONE.

The step is SGLang's: draft, verify, then extend the drafter's KV with what was committed. Two
parts of it are replaced. The chain to verify may take tokens from a gateway's draft, and so be
longer, and the plugin's sampler draws the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from ..target.drafts import Checked, Ints, Plan, read_checked
from ..verify import Accepted
from ..verify.layout import Layout
from ..verify.line_up import Chains
from ..verify.sampler import Sampler
from ..verify.stack import stack
from ..verify.transfer import HostCopy, record_event, to_device
from .grammar import GrammarMasks
from .slots import Members
from .stacked_graphs import StackedGraphs
from .verifier import Launched, Verifier


@dataclass(slots=True)
class _Step:
    """The decode step that is being launched."""

    members: Members
    layout: Layout
    plan: Plan | None
    positions: Tensor  # int64 [B]: the answers' lengths
    # From the end of drafting on:
    local: Tensor | None = None
    sources: tuple[Tensor, Tensor] | None = None  # as in `verify.stack`; None: all are local
    chains: Chains | None = None
    masks: GrammarMasks | None = None


class Stacked(Verifier):
    """Each public method without a namesake in `Verifier` wraps a function of SGLang's."""

    graphs: StackedGraphs

    def __init__(self, eagle_worker: Any) -> None:
        super().__init__(eagle_worker.target_worker)
        self.local_length = eagle_worker.speculative_num_steps
        self.graphs = StackedGraphs(eagle_worker)
        self.widest = self.graphs.widths[-1]
        self._step: _Step | None = None
        self._last: tuple[Ints, Tensor] | None = None  # the last launch's slots, and its tokens

    def forward(self, forward: Callable[..., Any], worker: Any, batch: Any, **options: Any) -> Any:
        """The whole step."""
        if batch.forward_mode.is_idle():  # under DP attention, for a step of the other groups
            agreed = None if batch.is_extend_in_batch else self.agreed_width
            with self.graphs.using(agreed or 1 + self.local_length):
                return forward(worker, batch, **options)
        if not batch.forward_mode.is_decode():
            self._begin_prefill(batch)
            result = forward(worker, batch, **options)
            self._prefill_launched(batch, result)
            return result
        self._step = step = self._begin_step(batch)
        with self.graphs.using(step.layout.width):
            result = forward(worker, batch, **options)
        self.hook.launched()
        self._slots.seq_lens[step.members.slots] += 1
        checked = _read_later(step) if self.hook.tracking else None
        done = record_event(self.device)
        self.in_flight.append(Launched(result, step.members, step.layout, done, checked))
        return result

    def prefill(self, forward: Callable[..., Any], worker: Any, batch: Any, **options: Any) -> Any:
        """A forward pass of the target's model. Only a prefill's is given a batch."""
        if batch is None or batch.forward_mode.is_idle():
            return forward(worker, batch, **options)
        result = forward(worker, batch, is_verify=True, **options)
        accepted = self._first_tokens(batch, result.logits_output)
        self._last = self._slots.members(batch).slots, accepted.tokens
        result.next_token_ids = accepted.tokens.flatten().long()
        return result

    def choose(
        self,
        build: Callable[..., Any],
        batch: Any,
        draft_input: Any,
        parents: Tensor,
        ranks: Tensor,
        local: Tensor,
        *more: Any,
        **options: Any,
    ) -> Any:
        """The making of the verify step's input from the local drafts."""
        step = self._step
        if step is None or batch.forward_mode.is_idle():
            return build(batch, draft_input, parents, ranks, local, *more, **options)
        if torch.version.hip and (group := get_parallel().attn_tp_group).world_size > 1:
            group.broadcast(local, src=0)  # on ROCm the ranks' drafts can differ
        drafts, width, lengths = local, step.layout.width, step.layout.full_lengths
        if step.plan:
            last_runs = self._last_runs(step.plan, draft_input.bonus_tokens)
            (tokens, lengths), *sources = stack(step.plan, width, step.positions, last_runs, local)
            step.sources = sources[0], sources[1]
            drafts = tokens[:, 1:].contiguous()
        elif width > 1 + self.local_length:
            drafts = torch.nn.functional.pad(local, (0, width - 1 - self.local_length))
            lengths = lengths.clamp(max=1 + self.local_length)
        if width > 1 + self.local_length:
            parents, ranks = self.graphs.chain_links(width, len(local))
            options["num_steps"] = width - 1
        verify_input = build(batch, draft_input, parents, ranks, drafts, *more, **options)
        if (undrafted := step.members.undrafted) is not None:
            lengths = lengths.masked_fill(undrafted, 1)
        step.chains = Chains(verify_input.draft_token.view(-1, width), lengths)
        step.local = local.clone() if self.hook.tracking else None  # it lies in a graph's pool
        step.masks = GrammarMasks(batch.reqs, step.chains) if batch.has_grammar else None
        return verify_input

    def advance_grammars(self, _: object, *, barrier: Callable[[], None] | None, **__: Any) -> None:
        """The making of the grammars' masks, which `sample` does instead."""
        if barrier:  # the step before is read while this one runs
            self._settle_all()
            barrier()

    def sample(
        self,
        sample: Callable[..., Any],
        verify_input: Any,
        batch: Any,
        output: Any,
        *more: Any,
        **options: Any,
    ) -> Any:
        """The sampler. Returns each row's token, the counts, and the rows that were accepted."""
        step = self._step
        if step is None or batch.forward_mode.is_idle():
            return sample(verify_input, batch, output, *more, **options)
        assert step.chains
        layout, counts = step.layout, self._slots.settings.counts
        wide = layout.width > 1 + self.local_length
        if wide and batch.return_hidden_states and output.hidden_states is not None:
            # The next step's draft graph could overwrite them while they are copied to the host.
            output.hidden_states = output.hidden_states.clone()
        sampler = Sampler(step.members.settings, counts, layout, step.positions)
        accepted, step.chains = self._sample(batch, output, sampler, step.chains, step.masks)
        self._last = step.members.slots, accepted.tokens
        return accepted.tokens.flatten(), accepted.counts, _accepted_rows(layout, accepted)

    def _begin_step(self, batch: Any) -> _Step:
        """The host chooses the width. It is the local drafts' own, unless a gateway has more."""
        members = self._slots.members(batch)
        count, width = len(members.slots), 1 + self.local_length
        plan = self.plan.for_batch(members.slots) if self.plan else None
        if self.agreed_width:
            width = self.agreed_width
        elif plan:
            longest = int(self._slots.seq_lens[members.slots].max()) + plan.lag
            width = self.graphs.fitting_width(count, 1 + int(plan.expected.max()), longest)
        layout = Layout.padded_to(width, count, self.device)
        return _Step(members, layout, plan, batch.seq_lens + members.position_offsets)

    def _last_runs(self, plan: Plan, last_tokens: Tensor) -> Tensor:
        """What `line_up` reads: the tokens of the step in flight, then each sequence's last token.

        SGLang relays only the last. A sequence that is not in that step gets another's, unread.
        """
        last_tokens = last_tokens.long()[:, None]
        if not plan.lag:
            return last_tokens
        assert self._last
        slots, tokens = self._last
        if not np.array_equal(slots, plan.slots):
            order = slots.argsort()
            places = order.take(slots.searchsorted(plan.slots, sorter=order), mode="clip")
            tokens = tokens[to_device(places, self.device)]
        return torch.cat((tokens, last_tokens), 1)


def _accepted_rows(layout: Layout, accepted: Accepted) -> Tensor:
    """int32 [B, width], ending in -1."""
    depths = layout.depths.view(-1, layout.width)
    return torch.where(depths < accepted.counts[:, None], layout.grid(), -1).int()


def _read_later(step: _Step) -> Callable[[Ints, Ints], Checked]:
    assert step.chains and step.local is not None
    columns = step.local, step.chains.lengths[:, None], *(step.sources or ())
    copy, length = HostCopy(torch.cat(columns, 1)), step.local.shape[1]
    return lambda tokens, counts: read_checked(copy.wait(), length, tokens, counts)
