"""Streams that last for one call, and read another stream's KV up to where they leave it.

A fork has a request slot of its own, whose row of KV indices starts as a copy of its parent's. So
no KV is copied, and the parent has to keep its context until its forks are released.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_token_slots

from ..protocol import MAX_BRANCHES
from .memory import Memory
from .streams import Job


class Forks:
    def __init__(self, scheduler: Any, memory: Memory, pass_rows: int) -> None:
        self._memory, self._tree = memory, scheduler.tree_cache
        self._table = scheduler.req_to_token_pool
        self._allocator = scheduler.token_to_kv_pool_allocator
        # A fork would have to copy the page that it starts in, and a sliding window has two pools.
        possible = scheduler.page_size == 1 and not scheduler.is_hybrid_swa
        self._pass_rows = pass_rows
        self.max_rows = min(pass_rows, memory.max_slots) if possible else 0
        self._places: dict[Job, torch.Tensor] = {}  # of each fork's own KV
        self.tokens = 0  # in all of those

    @property
    def slots(self) -> int:
        return len(self._places)

    def start(self, running: Sequence[Job]) -> None:
        """For those that have just got their first token. Each gets one before any gets two."""
        jobs = [job for job in running if job.draft.tokens and job.forks is None]
        for job in jobs:
            job.forks = []
        asking = [job for job in jobs if job.update.forks and job.update.count > 1]
        if not (asking and self.max_rows):
            return
        wanted = [
            (job, job.update.forks[rank])
            for rank in range(MAX_BRANCHES)
            for job in asking
            if rank < len(job.update.forks)
        ]
        room = self._room(len(running), max(job.update.count for job in asking))
        if pairs := [(job, job.fork(fork)) for job, fork in wanted[:room]]:
            self._reserve(pairs)

    def release(self, job: Job) -> None:
        """After a fault in `start`, a fork may have no memory."""
        if forks := [fork for fork in job.forks or () if fork in self._places]:
            places = torch.cat([self._places.pop(fork) for fork in forks])
            self._allocator.free(places)
            self._table.free_rows([fork.stream.req.kv.req_pool_idx for fork in forks])
            self.tokens -= len(places)

    def _room(self, jobs: int, length: int) -> int:
        """How many forks of that length fit a pass, and leave native requests what they need."""
        tokens, slots = self._memory.spare()
        lent = min(self._pass_rows - jobs, self._memory.max_slots - self._memory.slots)
        return max(0, min(tokens // length, slots, lent - self.slots))

    def _reserve(self, pairs: list[tuple[Job, Job]]) -> None:
        """`pairs`: a parent and its fork."""
        indices, device = self._table.req_to_token, self._table.device
        forks = [fork for _, fork in pairs]
        counts = [fork.missing for fork in forks]  # a draft's last token is never read
        places = alloc_token_slots(self._tree, sum(counts))
        rows = self._table.alloc_rows(len(forks))
        for (parent, fork), row, own in zip(pairs, rows, places.split(counts), strict=True):
            req = fork.stream.req = copy(parent.stream.req)
            req.kv = copy(req.kv)
            req.kv.req_pool_idx = row
            self._places[fork] = own
        self.tokens += len(places)

        parents = [parent.stream.req.kv.req_pool_idx for parent, _ in pairs]
        targets, sources = torch.tensor([rows, parents], device=device)
        shared = max(fork.stream.read for fork in forks)
        indices[targets, :shared] = indices[sources, :shared]
        cells = [
            (row, fork.stream.read + offset)
            for fork, row in zip(forks, rows, strict=True)
            for offset in range(fork.missing)
        ]
        indices[tuple(torch.tensor(cells, device=device).T)] = places.to(indices.dtype)
