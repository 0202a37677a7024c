"""Streams' memory on a model whose sliding-window layers have a KV pool of their own.

A token has a slot in each pool. SGLang frees the sliding-window slots that are behind the window
only as tokens enter the prefix cache, so a stream can rewrite all of its own tokens as usual.
"""

import torch
from sglang.srt.mem_cache.common import evict_from_tree_cache

from .memory import Memory
from .streams import Stream


class SlidingWindowMemory(Memory):
    def share(self, stream: Stream, length: int) -> None:
        """A cached prefix can be reused only where the window before its end was kept.

        Sharing keeps one such window, so this also stops where the stream left another's prefix,
        and one window before the end, for a context that comes back without its last tokens.
        """
        req = stream.req
        # Given this, SGLang would also free slots that the stream may rewrite.
        branch, req.swa_branching_seqlen = req.swa_branching_seqlen or 0, None
        for stop in sorted({min(branch, length), length - self._tree.sliding_window_size, length}):
            super().share(stream, stop)

    def _free_tokens(self) -> int:
        full = self._allocator.full_available_size() + self._tree.full_evictable_size()
        sliding = self._allocator.swa_available_size() + self._tree.swa_evictable_size()
        return int(min(full, sliding))

    def _allocate(self, tokens: int) -> torch.Tensor:
        """From each pool by itself: the joint allocator's `alloc` takes only pages of 1."""
        allocator = self._allocator
        evict_from_tree_cache(self._tree, tokens)
        if allocator.available_size() < tokens:
            raise MemoryError(f"evicting from the prefix cache did not free {tokens} tokens")
        full: torch.Tensor = allocator.full_attn_allocator.alloc(tokens)
        allocator.set_full_to_swa_mapping(full, allocator.swa_attn_allocator.alloc(tokens))
        return full
