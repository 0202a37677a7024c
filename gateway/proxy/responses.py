"""Which replica stores a response of /v1/responses."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Sequence

from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.subrequest import Subrequest

_MAX_REMEMBERED = 20_000
_ID = r"[\w-]{1,200}"
_FIRST_ID = re.compile(rb'"id": ?"(%b)"' % _ID.encode())


class ResponseLocator:
    def __init__(self) -> None:
        self._replica_of: OrderedDict[str, Replica] = OrderedDict()

    def remember(self, opening: bytes, replica: Replica) -> bool:
        """Takes the start of an answer, streamed or not. False until its id has come."""
        if found := _FIRST_ID.search(opening):
            self._store(found[1].decode(), replica)
        return found is not None

    async def locate(
        self, response: str, replicas: Sequence[Replica], subrequest: Subrequest
    ) -> Replica | None:
        """Asks the replicas about an id that another worker or gateway saw, or that is old."""
        if (replica := self._replica_of.get(response)) and replica in replicas:
            return replica
        if len(replicas) < 2 or not re.fullmatch(_ID, response, re.ASCII):
            return None

        async def holder(replica: Replica) -> Replica | None:
            reply = await subrequest.get(replica, f"/v1/responses/{response}")
            return replica if reply.status == 200 else None

        probes = [asyncio.create_task(holder(r)) for r in replicas if r.healthy]
        try:
            for probe in asyncio.as_completed(probes):
                if replica := await probe:
                    self._store(response, replica)
                    return replica
        finally:
            for task in probes:
                task.cancel()
        return None

    def _store(self, response: str, replica: Replica) -> None:
        self._replica_of[response] = replica
        if len(self._replica_of) > _MAX_REMEMBERED:
            self._replica_of.popitem(last=False)
