"""The sampling settings of the running requests, by slot, and those of a batch on the device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..target.drafts import Ints
from .penalties import Penalized, TokenCounts
from .transfer import Device, to_device

NO_PENALTIES = 0.0, 0.0, 1.0


@dataclass(frozen=True, slots=True)
class Settings:
    seed: int
    temperature: float = 0.0  # 0: greedy
    top_k: int = 1 << 30
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: tuple[float, float, float] = NO_PENALTIES  # frequency, presence, repetition
    min_tokens: int = 0
    stop_tokens: Collection[int] = ()  # forbidden until the answer has `min_tokens`
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Filters(NamedTuple):
    temperatures: Tensor  # float32 [B]: 0 where no filter applies
    top_ks: Tensor  # int32 [B]
    top_ps: Tensor  # float32 [B]
    min_ps: Tensor  # float32 [B]


class TokenValues(NamedTuple):
    """A value for each of a few tokens of some sequences."""

    sequences: Tensor  # int64 [N]: places in the batch
    tokens: Tensor  # int64 [N, 1]
    values: Tensor  # [N, 1]


class BatchSettings(NamedTuple):
    """None stands for a setting that no sequence has."""

    seeds: Tensor  # int64 [B]
    temperatures: Tensor  # float32 [B]
    filters: Filters | None
    penalized: Penalized | None
    min_tokens: TokenValues | None  # for each stop token
    logit_bias: TokenValues | None


class _TokenValuesBySlot:
    def __init__(self, slots: int, dtype: type) -> None:
        self._dtype = dtype
        self._sizes = np.zeros(slots, np.int64)
        self._arrays: dict[int, tuple[Ints, NDArray[Any]]] = {}

    def set(self, slot: int, values: Mapping[int, float]) -> None:
        self._sizes[slot] = len(values)
        self._arrays.pop(slot, None)
        if values:
            tokens = np.fromiter(values, np.int64)
            self._arrays[slot] = tokens, np.fromiter(values.values(), self._dtype)

    def upload(self, slots: Ints, device: Device) -> TokenValues | None:
        sizes = self._sizes[slots]
        if not sizes.any():
            return None
        arrays = zip(*(self._arrays[slot] for slot in slots[sizes > 0].tolist()), strict=True)
        tokens, values = (to_device(np.concatenate(each)[:, None], device) for each in arrays)
        return TokenValues(to_device(np.arange(len(slots)).repeat(sizes), device), tokens, values)


class SettingsTable:
    def __init__(self, slots: int, vocab_size: int, device: Device) -> None:
        self.counts = TokenCounts(vocab_size, device)
        self._vocab_size, self._device = vocab_size, device
        self._seeds = np.zeros(slots, np.int64)
        self._temperatures = np.zeros(slots, np.float32)
        self._filters = np.zeros((3, slots), np.float32)  # temperature, top-p, min-p
        self._top_ks = np.zeros(slots, np.int32)
        self._penalties = np.zeros((3, slots), np.float32)
        self._entries = np.full(slots, -1)  # of the counts
        self._min_tokens = _TokenValuesBySlot(slots, np.int64)
        self._logit_bias = _TokenValuesBySlot(slots, np.float32)

    def begin(self, slot: int, settings: Settings, output: Sequence[int]) -> None:
        """`output` is the answer so far, which a request has after a retraction."""
        self.release(slot)
        filtered = settings.top_k < self._vocab_size or settings.top_p < 1 or settings.min_p > 0
        self._seeds[slot] = settings.seed
        self._temperatures[slot] = settings.temperature
        self._filters[:, slot] = settings.temperature * filtered, settings.top_p, settings.min_p
        self._top_ks[slot] = min(settings.top_k, self._vocab_size)
        if settings.penalties != NO_PENALTIES:
            self._penalties[:, slot] = settings.penalties
            self._entries[slot] = self.counts.allocate(output)
        stops = settings.stop_tokens if len(output) < settings.min_tokens else ()
        known_stops = (token for token in stops if 0 <= token < self._vocab_size)
        self._min_tokens.set(slot, dict.fromkeys(known_stops, settings.min_tokens))
        self._logit_bias.set(slot, settings.logit_bias)

    def release(self, slot: int) -> None:
        """Frees the device memory of a request that no later step will hold."""
        if self._entries[slot] >= 0:
            self.counts.release(int(self._entries[slot]))
            self._entries[slot] = -1

    def upload(self, slots: Ints) -> BatchSettings:
        return BatchSettings(
            seeds=to_device(self._seeds[slots], self._device),
            temperatures=to_device(self._temperatures[slots], self._device),
            filters=self._upload_filters(slots),
            penalized=self._upload_penalized(slots),
            min_tokens=self._min_tokens.upload(slots, self._device),
            logit_bias=self._logit_bias.upload(slots, self._device),
        )

    def _upload_filters(self, slots: Ints) -> Filters | None:
        filters = self._filters.take(slots, 1)
        if not filters[0].any():
            return None
        temperatures, top_ps, min_ps = to_device(filters, self._device)
        return Filters(temperatures, to_device(self._top_ks[slots], self._device), top_ps, min_ps)

    def _upload_penalized(self, slots: Ints) -> Penalized | None:
        places = (self._entries[slots] >= 0).nonzero()[0]
        if not len(places):
            return None
        entries = self._entries[slots[places]]
        sequences, on_device = to_device(np.stack((places, entries)), self._device)
        settings = to_device(self._penalties.take(slots[places], 1), self._device)
        return Penalized(sequences, on_device, entries, settings)
