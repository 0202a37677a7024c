"""Chooses a replica: the one that has the prompt's prefix cached, unless it is too busy."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Protocol, TypeVar
from zlib import crc32

from spectre.gateway.engines.endpoint import Endpoint

_SHORTEST = 64  # bytes; below this a prefix is mostly the request's JSON
_MAX_PREFIXES = 1 << 16
_SLACK = 1.25  # a warm cache is worth a quarter more load, and one request


class Loaded(Protocol):
    in_flight: int
    endpoint: Endpoint


R = TypeVar("R", bound=Loaded)


def _marks(prefix: bytes) -> list[int]:
    """A checksum of the first 64, 96, 144, ... bytes: few for a long prompt, and never more than
    a third short of what two prompts share."""
    marks, start, end, checksum = [], 0, _SHORTEST, 0
    while end <= len(prefix):
        checksum = crc32(prefix[start:end], checksum)
        marks.append(end << 32 | checksum)
        start, end = end, end + end // 2
    return marks


class Balancer:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()  # mark: URL, least recently used first

    def choose(self, replicas: Sequence[R], prefix: bytes) -> R:
        if len(replicas) == 1:
            return replicas[0]
        least = min(replica.in_flight for replica in replicas)
        marks = _marks(prefix)
        chosen = self._warm(replicas, marks, least * _SLACK + 1)
        if chosen is None:
            idlest = [replica for replica in replicas if replica.in_flight == least]
            chosen = _settle(idlest, prefix) if marks else random.choice(idlest)
        for mark in marks:
            self._homes[mark] = chosen.endpoint.url
            self._homes.move_to_end(mark)
        while len(self._homes) > _MAX_PREFIXES:
            self._homes.popitem(last=False)
        return chosen

    def _warm(self, replicas: Sequence[R], marks: list[int], ceiling: float) -> R | None:
        for mark in reversed(marks):
            if home := self._homes.get(mark):
                fit = (r for r in replicas if r.endpoint.url == home and r.in_flight <= ceiling)
                return next(fit, None)
        return None


def _settle(replicas: Sequence[R], prefix: bytes) -> R:
    """By rendezvous hashing, so that gateways, which share nothing, tend to agree."""
    start = prefix[:_SHORTEST]
    return max(replicas, key=lambda r: blake2b(start + r.endpoint.url.encode()).digest())
