"""Chooses a replica: the one that has the prompt's prefix cached, unless it is too busy."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from zlib import crc32

from spectre.gateway.proxy.replica import Replica

_SHORTEST = 64  # bytes; below this a prefix is mostly the request's JSON
_MAX_PREFIXES = 1 << 16
_SLACK = 1.25  # a warm cache is worth a quarter more load, and one request


def _prefix_hashes(prefix: bytes) -> list[int]:
    """A checksum of the first 64, 96, 144, ... bytes: few for a long prompt, and never more than
    a third short of what two prompts share."""
    hashes = []
    start, end = 0, _SHORTEST
    checksum = 0
    while end <= len(prefix):
        checksum = crc32(prefix[start:end], checksum)
        hashes.append(end << 32 | checksum)
        start, end = end, end + end // 2
    return hashes


class Balancer:
    def __init__(self) -> None:
        self._replica_of: OrderedDict[int, str] = OrderedDict()  # URLs by hash, oldest use first

    def choose(self, replicas: Sequence[Replica], prefix: bytes) -> Replica:
        if len(replicas) == 1:
            return replicas[0]
        least = min(replica.in_flight for replica in replicas)
        hashes = _prefix_hashes(prefix)
        chosen = self._with_cache(replicas, hashes, least * _SLACK + 1)
        if chosen is None:
            idlest = [replica for replica in replicas if replica.in_flight == least]
            chosen = _rendezvous(idlest, prefix) if hashes else random.choice(idlest)
        for key in hashes:
            self._replica_of[key] = chosen.endpoint.url
            self._replica_of.move_to_end(key)
        while len(self._replica_of) > _MAX_PREFIXES:
            self._replica_of.popitem(last=False)
        return chosen

    def _with_cache(
        self, replicas: Sequence[Replica], hashes: list[int], ceiling: float
    ) -> Replica | None:
        for key in reversed(hashes):
            if url := self._replica_of.get(key):
                fit = (r for r in replicas if r.endpoint.url == url and r.in_flight <= ceiling)
                return next(fit, None)
        return None


def _rendezvous(replicas: Sequence[Replica], prefix: bytes) -> Replica:
    """By rendezvous hashing, so that gateways, which share nothing, tend to agree."""
    start = prefix[:_SHORTEST]
    return max(replicas, key=lambda r: blake2b(start + r.endpoint.url.encode()).digest())
