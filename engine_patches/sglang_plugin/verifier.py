"""What every target does around a forward pass: draws the tokens, and reports them a step later."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.sampler import apply_custom_logit_processor

from ..target.drafts import Checked, Ints, Plan
from ..verify import Accepted
from ..verify.layout import Layout
from ..verify.line_up import Chains
from ..verify.sampler import Sampler
from ..verify.transfer import record_event
from . import requests
from .grammar import GrammarMasks
from .graphs import VerifyGraphs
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
    # Given the step's tokens and their counts, what it verified. None: no draft, or nobody asks.
    checked: Callable[[Ints, Ints], Checked] | None = None
    complete: NDArray[np.bool_] | None = None  # for a prefill: the prompts that it finishes


class Verifier:
    """The base of `SpectreWorker` and `Stacked`, which differ in their decode steps."""

    hook: SchedulerHook
    graphs: VerifyGraphs
    widest: int  # of a step
    local_length = 0  # of the engine's own drafts

    def __init__(self, target_worker: Any) -> None:
        self.model_runner = target_worker.model_runner
        self.device: str = self.model_runner.device
        self.plan: Plan | None = None
        self.agreed_width: int | None = None  # under DP attention: all groups' next decode step's
        self.in_flight: deque[Launched] = deque()  # one at a launch, and two just after it
        self._target_worker = target_worker
        self._prefills = 0
        config = self.model_runner.model_config
        if config.is_encoder_decoder or not config.is_generation:
            raise ValueError("SPECTRE does not work with encoder-decoder or embedding models")

    def width_limit(self, batch_size: int) -> int:
        """The widest step that a batch of this size may take."""
        return self.graphs.width_limit(batch_size)

    def vote(self, batch: Any) -> tuple[int, int]:
        """The width that this batch's next decode step wants, and the widest that it can take."""
        slots = batch.req_pool_indices_cpu.numpy()
        wanted = 1 + int(self.plan.for_batch(slots).expected.max()) if self.plan else 1
        unread = sum(step.layout.width for step in self.in_flight)
        longest = int(self._slots.seq_lens[slots].max()) + unread
        fit = self.graphs.fitting_width
        return fit(len(slots), wanted, longest), fit(len(slots), self.widest, longest)

    def blocks_behind(self, step: Launched) -> bool:
        """Whether the next launch has to read this step's tokens first."""
        return False

    def make_slots(self) -> None:
        """Comes once SGLang's pools are made."""
        runner = self.model_runner
        if runner.ngram_embedding_manager.enabled:
            raise ValueError("SPECTRE does not work with models that have n-gram embeddings")
        count = len(runner.req_to_token_pool.req_to_token)
        self._slots = Slots(count, runner.model_config.vocab_size, self.device)

    def begin(self, reqs: Sequence[Any], slots: Ints, seq_lens: Ints, drawn: bool = False) -> None:
        """For requests that will have `seq_lens` tokens of KV, and one more token without.

        `drawn`: that token already ends their answers, as on a decode server.
        """
        self._prefills += 1
        for req in reqs:
            requests.set_constants(req, (self._target_worker.random_seed, self._prefills))
        self._slots.begin(reqs, slots, seq_lens, drawn)
        self.hook.opened(reqs)

    def settle(self) -> None:
        """Waits for the oldest step in flight, and reports its tokens."""
        step = self.in_flight.popleft()
        step.result.copy_done.synchronize()
        timing = self.hook.ended(step)
        slots = step.members.slots
        if step.layout.width == 1 and not self.hook.tracking:
            return
        kept = self._slots.unchanged(step.members)
        if step.complete is None:
            counts = step.result.accept_lens.numpy()
            self._slots.seq_lens[slots[kept]] += counts[kept] - 1
        else:
            counts = np.ones_like(slots)
            kept &= step.complete
        if not self.hook.tracking:
            return
        tokens = step.result.next_token_ids.numpy().reshape(len(slots), -1)
        checked = step.checked(tokens, counts) if step.checked else Checked(np.zeros_like(counts))
        if np.count_nonzero(kept) < len(kept):
            slots, tokens, counts = slots[kept], tokens[kept], counts[kept]
            checked = checked.of(kept)
        self.hook.committed(slots, tokens, counts, checked, timing)

    def is_decoding(self, slot: int) -> bool:
        """Whether a decode step in flight writes the KV of this slot's last token."""
        return any(step.complete is None and slot in step.members.slots for step in self.in_flight)

    def _settle_all(self) -> None:
        while self.in_flight:
            self.settle()

    def _begin_prefill(self, batch: Any) -> None:
        self.begin(batch.reqs, batch.req_pool_indices_cpu.numpy(), batch.seq_lens_cpu.numpy())

    def _first_tokens(self, batch: Any, output: Any) -> Accepted:
        """They are drawn like the others, so that one seed covers the whole answer."""
        members = self._slots.members(batch)
        layout = Layout.padded_to(1, len(members.slots), self.device)
        chains = Chains(layout.depths[:, None], layout.full_lengths)  # no draft, so not read
        positions = batch.seq_lens + members.position_offsets - 1
        sampler = Sampler(members.settings, self._slots.settings.counts, layout, positions)
        masks = GrammarMasks(batch.reqs, chains) if batch.has_grammar else None
        accepted, _ = self._sample(batch, output, sampler, chains, masks)
        if batch.return_logprob:
            add_logprobs(batch, output, layout, accepted)
            output.next_token_logprobs = output.next_token_logprobs.flatten()
        return accepted

    def _prefill_launched(self, batch: Any, result: Any) -> None:
        members = self._slots.members(batch)
        layout = Layout.padded_to(1, len(members.slots), self.device)
        complete = [req.extend_end == len(req.full_untruncated_fill_ids) for req in batch.reqs]
        done = record_event(self.device)
        self.in_flight.append(Launched(result, members, layout, done, complete=np.array(complete)))

    def _sample(
        self, batch: Any, output: Any, sampler: Sampler, chains: Chains, masks: GrammarMasks | None
    ) -> tuple[Accepted, Chains]:
        """`output` is SGLang's logits output. Its logits are adjusted in place."""
        logits, layout = output.next_token_logits, sampler.layout
        sampler.adjust(logits, chains)
        if masks:
            chains = masks.apply(logits, layout, self.hook.fail)
        if batch.sampling_info.has_custom_logit_processor:
            _apply_processors(logits, batch.sampling_info, layout)
        return sampler.draw(logits, chains), chains


def _apply_processors(logits: torch.Tensor, info: Any, layout: Layout) -> None:
    """Requests with a custom logit processor have no drafts, so only first rows matter."""
    if layout.width == 1:
        apply_custom_logit_processor(logits, info)
    else:
        first_rows = logits[layout.starts_tensor]
        apply_custom_logit_processor(first_rows, info)
        logits[layout.starts_tensor] = first_rows
