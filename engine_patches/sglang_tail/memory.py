"""Streams' request slots and KV, borrowed from the scheduler's pools.

A stream keeps the slots past a rollback and writes over them, so a rollback frees nothing.
"""

from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS
from sglang.srt.mem_cache.allocation import alloc_token_slots
from sglang.srt.mem_cache.common import match_kv_cache
from sglang.srt.sampling.sampling_params import SamplingParams

from .streams import Stream

EVICT_FIRST = -(1 << 30)  # a priority, for --radix-eviction-policy priority


class Memory:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._tree = scheduler, scheduler.tree_cache
        self._table, self._page = scheduler.req_to_token_pool, scheduler.page_size
        self._allocator = scheduler.token_to_kv_pool_allocator
        self.max_slots = self._table.size // 2
        self._max_tokens = scheduler.max_total_num_tokens // 2 // self._page * self._page
        self._held: dict[Stream, int] = {}  # tokens in whole pages, with the cached prefix
        self._tokens = 0
        self.window: int = min(scheduler.max_req_input_len, self._max_tokens)

    @property
    def slots(self) -> int:
        return len(self._held)

    def private_tokens(self) -> int:
        """Those that neither the allocator nor the prefix cache counts."""
        return self._tokens - sum(int(stream.req.kv.cache_protected_len) for stream in self._held)

    def native_needs(self) -> tuple[int, int]:
        """Tokens and request slots: no fewer than the scheduler's next step may ask for."""
        scheduler, page = self._scheduler, self._page
        running, waiting = scheduler.collect_inflight_reqs(), scheduler.waiting_queue
        chunked = [scheduler.chunked_req] if scheduler.chunked_req else []
        if not (waiting or chunked or scheduler.grammar_manager.grammar_queue):
            return 2 * page * len(running), 0
        waiting = [*waiting, *scheduler.grammar_manager.grammar_queue]
        tokens = sum(req.seqlen for req in (*waiting, *chunked))
        for req in {*running, *waiting, *chunked}:
            tokens += min(req.sampling_params.max_new_tokens, CLIP_MAX_NEW_TOKENS) + 2 * page
        return tokens, len(waiting)

    def has_free(self, tokens: int, slots: int) -> bool:
        return bool(tokens <= self._free_tokens() and slots <= self._table.available_size())

    def spare(self) -> tuple[int, int]:
        """The free tokens and request slots that native requests will not need."""
        tokens, slots = self.native_needs()
        return self._free_tokens() - tokens, self._table.available_size() - slots

    def fits(self, stream: Stream, length: int, natives: tuple[int, int]) -> bool:
        tokens = max(0, self._in_pages(length) - self._held.get(stream, 0))
        slots = int(stream not in self._held)
        return (
            self._tokens + tokens <= self._max_tokens
            and self.slots + slots <= self.max_slots
            and self.has_free(tokens + natives[0], slots + natives[1])
        )

    def reserve(self, stream: Stream, length: int) -> None:
        """The caller has seen that it fits."""
        if stream not in self._held:
            self._adopt_prefix(stream)
        kv, start, end = stream.req.kv, self._held[stream], self._in_pages(length)
        if start < end:
            places = self._allocate(end - start)
            kv.kv_allocated_len = stop = min(end, self._table.max_context_len)
            self._table.write((kv.req_pool_idx, slice(start, stop)), places[: stop - start])
            self._held[stream] = end
            self._tokens += end - start

    def can_rewrite(self, stream: Stream, position: int) -> bool:
        """The KV of a cached prefix is shared."""
        return stream.req is None or bool(position >= stream.req.kv.cache_protected_len)

    def share(self, stream: Stream, length: int) -> None:
        """Puts tokens that it has read in the prefix cache, for other streams with its salt."""
        req = stream.req
        if length > req.kv.cache_protected_len:
            req.origin_input_ids = req.full_untruncated_fill_ids = stream.tokens[:length]
            self._tree.checkpoint(req, up_to=length)

    def release(self, stream: Stream) -> None:
        """What it has read goes to the prefix cache, where anyone may evict it."""
        if stream not in self._held:
            return
        self.share(stream, stream.read)
        self._tokens -= self._held.pop(stream)
        req, stream.req, stream.read = stream.req, None, 0
        if req.kv.cache_protected_len < req.kv.kv_allocated_len:
            self._tree.free_kv_row(req.kv, [(req.kv.cache_protected_len, req.kv.kv_allocated_len)])
        self._tree.unlock(req.lock)
        self._table.free(req)

    def _free_tokens(self) -> int:
        return int(self._allocator.available_size() + self._tree.evictable_size())

    def _allocate(self, tokens: int) -> torch.Tensor:
        places: torch.Tensor = alloc_token_slots(self._tree, tokens)
        return places

    def _adopt_prefix(self, stream: Stream) -> None:
        tokens, greedy = stream.tokens[:], SamplingParams(max_new_tokens=1, temperature=0)
        req = Req("spectre-draft", "", tokens, greedy, cache_salt=f"spectre-draft:{stream.salt}")
        req.priority = EVICT_FIRST
        match_kv_cache(req, self._tree, tokens, max_prefix_len=len(tokens) - 1)
        req.lock = self._tree.lock(req.last_node)
        (slot,) = self._table.alloc([req])
        if cached := req.prefix_len:
            self._table.write((slot, slice(0, cached)), self._tree.prefix_device_indices(req))
        req.kv.cache_protected_len = req.kv.kv_allocated_len = cached
        stream.req, stream.read, self._held[stream] = req, cached, cached
        self._tokens += cached

    def _in_pages(self, tokens: int) -> int:
        return int(-(-tokens // self._page) * self._page)
