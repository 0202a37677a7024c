"""For each width past the local drafts' own: the graphs that verify, and that extend their KV.

The drafter's own steps are as many at every width, so their graphs stay SGLang's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.moe.utils import (
    speculative_moe_a2a_backend_context,
    speculative_moe_backend_context,
)
from sglang.srt.runtime_context import get_exec, get_spec
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.spec_utils import draft_pp_context, draft_tp_context
from torch import Tensor

from .graphs import Attribute, VerifyGraphs, setting


class StackedGraphs(VerifyGraphs):
    usage_name = "wide_verify"

    def __init__(self, eagle_worker: Any) -> None:
        super().__init__(eagle_worker.target_worker.model_runner)
        self._eagle_worker, self._drafter = eagle_worker, eagle_worker.draft_worker
        self._links: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def using(self, width: int) -> Iterator[None]:
        if width == self.widths[0]:
            yield
            return
        owners = self._eagle_worker, self._drafter
        sizes = [Attribute(owner, "speculative_num_draft_tokens", width) for owner in owners]
        spec = get_spec().override(speculative_num_draft_tokens=width)
        with super().using(width), setting(sizes), spec:
            yield

    def chain_links(self, width: int, count: int) -> tuple[Tensor, Tensor]:
        """Each draft token's parent and rank, from which SGLang builds a tree."""
        if width not in self._links:
            runner = self._runner
            ranks = torch.arange(width - 1, device=runner.device)
            ranks = ranks.repeat(len(runner.req_to_token_pool.req_to_token), 1)
            self._links[width] = ranks - 1, ranks
        parents, ranks = self._links[width]
        return parents[:count], ranks[:count]

    def fill_places(self) -> None:
        super().fill_places()
        drafter = self._drafter
        with (
            draft_pp_context(),
            draft_tp_context(drafter.parallel_layout),
            speculative_moe_backend_context(),
            speculative_moe_a2a_backend_context(),
        ):
            if (backend := self._extend_backend()) is None:
                return
            drafter.draft_runner.kv_index_translator.bind_and_verify_backends([backend])
            drafter.draft_extend_attn_backend = drafter.draft_runner.attn_backend = backend
            if (stock := drafter.cuda_graph_runner_for_draft_extend) is not None:
                drafter.cuda_graph_runner_for_draft_extend = type(stock)(drafter)

    def _extend_backend(self) -> Any:
        drafter, context = self._drafter, self._runner.model_config.context_len
        factory = DraftBackendFactory(
            drafter.draft_runner,
            topk=1,
            speculative_num_steps=get_spec().speculative_num_steps,
            seed_dsa_topk_from_draft_extend=drafter.seed_dsa_topk_from_draft_extend,
        )
        # One split, as in `build_verify_backend`: only Triton's decode kernel reads their scratch.
        with get_exec().kernel.override(triton_attention_split_tile_size=context):
            return factory.create_draft_extend_backend()

    def places(self) -> list[tuple[Any, str]]:
        drafter = self._drafter
        return [
            *super().places(),
            (drafter, "draft_extend_attn_backend"),
            (drafter, "cuda_graph_runner_for_draft_extend"),
            (drafter.draft_runner, "attn_backend"),
        ]
