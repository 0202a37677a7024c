"""The tokens that a JSON schema, regex or tool call allows at each row of a step."""

from collections.abc import Sequence
from typing import Any

import torch

from ..verify.layout import Layout


class GrammarMasks:
    """Walks each grammar along its draft and back, cutting the draft where it is forbidden."""

    def __init__(self, reqs: Sequence[Any], width: int, vocab_size: int, device: str) -> None:
        self._grammars = [None if req.finished() else req.grammar for req in reqs]
        self._width, self._mask = width, None
        for grammar in filter(None, self._grammars):
            self._mask = grammar.allocate_vocab_mask(vocab_size, len(reqs) * width, device)
            if self._mask is not None:
                self._backend = grammar
                break
        for index, grammar in enumerate(self._grammars):
            if self._mask is None or not grammar or grammar.finished or grammar.is_terminated():
                self._grammars[index] = None
            else:
                grammar.fill_vocab_mask(self._mask, index * width)

    def follow(self, index: int, draft: tuple[int, ...]) -> tuple[int, ...]:
        """Fills the masks of a sequence's draft rows, and returns the part worth verifying."""
        grammar, mask = self._grammars[index], self._mask
        if grammar is None or mask is None:
            return draft
        if mask.dtype != torch.int32:  # Outlines, which cannot roll back
            return ()
        row, taken = index * self._width, 0
        try:
            for token in draft:
                word = token // 32
                if word >= mask.shape[1] or not int(mask[row + taken, word]) >> token % 32 & 1:
                    break
                grammar.accept_token(token)
                taken += 1
                if grammar.is_terminated():
                    return draft[: taken - 1]  # nothing can follow it
                grammar.fill_vocab_mask(mask, row + taken)
            return draft[:taken]
        finally:
            if taken:
                grammar.rollback(taken)

    def apply(self, logits: torch.Tensor, layout: Layout) -> None:
        if self._mask is not None:
            mask = self._backend.move_vocab_mask(self._mask, logits.device)
            rows = layout.owners * self._width + layout.depths.clamp(max=self._width - 1)
            self._backend.apply_vocab_mask(logits=logits, vocab_mask=mask[rows])
