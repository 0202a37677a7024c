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
        self._homes: OrderedDict[str, Replica] = OrderedDict()

    def remember(self, opening: bytes, replica: Replica) -> bool:
        """Takes the start of an answer, streamed or not. False until its id has come."""
        if found := _FIRST_ID.search(opening):
            self._store(found[1].decode(), replica)
        return found is not None

    async def locate(
        self, response: str, replicas: Sequence[Replica], subrequest: Subrequest
    ) -> Replica | None:
        """Asks the replicas about an id that another worker or gateway saw, or that is old."""
        if (home := self._homes.get(response)) and home in replicas:
            return home
        if len(replicas) < 2 or not re.fullmatch(_ID, response, re.ASCII):
            return None

        async def holder(replica: Replica) -> Replica | None:
            reply = await subrequest.get(replica, f"/v1/responses/{response}")
            return replica if reply.status == 200 else None

        questions = [asyncio.create_task(holder(r)) for r in replicas if r.healthy]
        try:
            for question in asyncio.as_completed(questions):
                if home := await question:
                    self._store(response, home)
                    return home
        finally:
            for task in questions:
                task.cancel()
        return None

    def _store(self, response: str, replica: Replica) -> None:
        self._homes[response] = replica
        if len(self._homes) > _MAX_REMEMBERED:
            self._homes.popitem(last=False)
