"""The tokens that a JSON schema, regex or tool call allows at each row of a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..verify.layout import Layout
from ..verify.line_up import Chains
from ..verify.transfer import HostCopy, to_device


class GrammarMasks:
    """Make it before the forward pass is launched, and apply it while that pass runs."""

    def __init__(self, reqs: Sequence[Any], chains: Chains) -> None:
        self._reqs, self._chains = reqs, chains
        self._drafts = None
        if chains.tokens.shape[1] > 1:
            self._drafts = HostCopy(torch.cat((chains.lengths[:, None], chains.tokens[:, 1:]), 1))

    def apply(
        self, logits: Tensor, layout: Layout, on_fault: Callable[[Exception], None]
    ) -> Chains:
        """Masks the logits, and returns the chains cut where a grammar forbids or ends them.

        The grammars must have taken every token of the steps before.
        """
        grammars = {index: req.grammar for index, req in enumerate(self._reqs) if _is_open(req)}
        width, chains = layout.width, self._chains
        # Row 0 of the mask allows everything. Each grammar has `width` rows after it.
        for backend in grammars.values():
            mask = backend.allocate_vocab_mask(
                logits.shape[1], 1 + len(grammars) * width, logits.device
            )
            if mask is not None:
                break
        else:
            return chains
        rows = np.zeros((len(self._reqs), width), np.int64)
        rows[list(grammars)] = np.arange(1, 1 + len(grammars) * width).reshape(-1, width)
        for index, grammar in grammars.items():
            grammar.fill_vocab_mask(mask, int(rows[index, 0]))

        if self._drafts is not None:
            drafts = self._drafts.wait()
            lengths = drafts[:, 0].astype(np.int32)
            for index, grammar in grammars.items():
                draft = drafts[index, 1 : lengths[index]].tolist()
                try:
                    lengths[index] = 1 + _follow(grammar, mask, int(rows[index, 0]), draft)
                except Exception as error:  # all ranks have the same grammars and drafts
                    on_fault(error)
                    lengths[index] = 1
            chains = Chains(chains.tokens, to_device(lengths, layout.device))

        mask = backend.move_vocab_mask(mask, logits.device)
        by_row = layout.flatten(to_device(rows, layout.device))
        backend.apply_vocab_mask(logits=logits, vocab_mask=mask[by_row])
        return chains


def _is_open(req: Any) -> bool:
    grammar = req.grammar
    return bool(grammar) and not (req.finished() or grammar.finished or grammar.is_terminated())


def _follow(grammar: Any, mask: Tensor, row: int, draft: list[int]) -> int:
    """Fills the masks of the rows after `row`, and returns how many tokens are worth verifying."""
    taken = 0
    try:
        for token in draft:
            word = token // 32
            if word >= mask.shape[1] or not int(mask[row + taken, word]) >> token % 32 & 1:
                break
            grammar.accept_token(token)
            taken += 1
            if grammar.is_terminated():
                return taken - 1  # nothing can follow it
            grammar.fill_vocab_mask(mask, row + taken)
        return taken
    finally:
        if taken:
            grammar.rollback(taken)
