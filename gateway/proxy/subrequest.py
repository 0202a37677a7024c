"""A GET that the gateway sends to an engine for a client, with that client's rights."""

import asyncio
from typing import NamedTuple

import aiohttp
from aiohttp import web

from spectre.gateway.failures.shortage import shortage
from spectre.gateway.proxy.access import Access
from spectre.gateway.proxy.replica import Replica, read_some
from spectre.gateway.proxy.routes import Kind, Route

TIMEOUT_SECONDS = 5.0
_ORDINARY = Route("other", Kind.PLAIN)


class Reply(NamedTuple):
    status: int  # 0: the engine did not answer
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()  # those of CORS


def cors_headers(response: aiohttp.ClientResponse) -> tuple[tuple[str, str], ...]:
    return tuple(
        (name, value)
        for name, value in response.headers.items()
        if name.lower().startswith(("access-control-", "vary"))
    )


class Subrequest:
    def __init__(
        self, session: aiohttp.ClientSession, access: Access, request: web.BaseRequest
    ) -> None:
        self._session = session
        self._access = access
        self._request = request

    async def get(self, replica: Replica, path: str) -> Reply:
        endpoint = replica.endpoint
        credentials = self._access.credentials(self._request, _ORDINARY, endpoint.key)
        headers = [(name.decode(), value.decode("latin-1")) for name, value in credentials]
        headers += [("Host", replica.host)]
        for name in ("Origin", "Via"):
            headers += [(name, value) for value in self._request.headers.getall(name, ())]
        headers += [("Via", "1.1 spectre")]
        options = endpoint.options()
        options["headers"] = headers
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._session.get(endpoint.url + path, **options) as response,
            ):
                return Reply(response.status, await read_some(response), cors_headers(response))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if shortage(error):  # the engine was not asked, so its silence would mislead
                raise
            return Reply(0)
