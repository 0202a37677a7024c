"""What every rank keeps for each running request, by its index in SGLang's request pool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..target.drafts import Ints
from ..verify.settings import NO_PENALTIES, BatchSettings, SettingsTable
from ..verify.transfer import to_device
from . import requests


class Members(NamedTuple):
    """A batch's requests, in its order."""

    slots: Ints
    serials: Ints  # a slot's serial changes at every prefill in it
    settings: BatchSettings
    position_offsets: Tensor  # int64 [B]: an answer's length, less the tokens that have KV
    undrafted: Tensor | None  # bool [B]: those for which no draft would be exact; None: none


class Slots:
    def __init__(self, count: int, vocab_size: int, device: str) -> None:
        self.settings = SettingsTable(count, vocab_size, device)
        # The tokens that have KV, counting one for each step in flight.
        self.seq_lens = np.zeros(count, np.int64)
        self._serials = np.zeros(count, np.int64)
        self._position_offsets = np.zeros(count, np.int64)
        self._undrafted = np.zeros(count, bool)
        self._penalized: dict[int, Any] = {}  # requests, by slot
        self._device = device
        self._last: tuple[Tensor, Members] | None = None

    def begin(self, reqs: Sequence[Any], slots: Ints, seq_lens: Ints, drawn: bool) -> None:
        """At each prefill: a new request's, a further chunk's, or the one after a retraction."""
        for slot in requests.departed(self._penalized):
            del self._penalized[slot]
            self.settings.release(slot)
        for req, slot in zip(reqs, slots.tolist(), strict=True):
            settings = requests.settings_of(req)
            self.settings.begin(slot, settings, req.output_ids)
            if settings.penalties != NO_PENALTIES:
                self._penalized[slot] = req
        self.seq_lens[slots] = seq_lens
        self._serials[slots] += 1
        answer_lengths = [len(req.output_ids) + (not drawn) for req in reqs]
        self._position_offsets[slots] = answer_lengths - seq_lens
        self._undrafted[slots] = [not requests.takes_drafts(req) for req in reqs]
        self._last = None

    def members(self, batch: Any) -> Members:
        """Uploaded once for each set of requests: SGLang makes new indices when that changes."""
        indices = batch.req_pool_indices_cpu
        if self._last is None or self._last[0] is not indices:
            slots = indices.numpy().astype(np.int64)
            offsets = to_device(self._position_offsets[slots], self._device)
            mask = self._undrafted[slots]
            undrafted = to_device(mask, self._device) if mask.any() else None
            settings = self.settings.upload(slots)
            self._last = indices, Members(slots, self._serials[slots], settings, offsets, undrafted)
        return self._last[1]

    def unchanged(self, members: Members) -> Any:
        """A mask of the members whose slots have had no prefill since."""
        return self._serials[members.slots] == members.serials
