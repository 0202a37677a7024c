"""One engine at one address: its connections, its load and its health."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import aiohttp
import msgspec

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Address, Model, Url
from spectre.gateway.config.tls import client_context
from spectre.gateway.failures.causes import describe
from spectre.gateway.failures.shortage import shortage
from spectre.gateway.proxy.upstream import Pool

logger = logging.getLogger("spectre.proxy")

CHECK_SECONDS = 2.0
RECHECK_SECONDS = 0.25  # doubles, up to CHECK_SECONDS, while a replica stays down
CHECK_TIMEOUT_SECONDS = 5.0
FAILURES_TO_EJECT = 2
_MAX_LISTING = 1 << 20


class _Card(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Card]


def endpoint_of(model: Model, url: Url, host: str) -> Endpoint:
    """The engine behind `url` at `host`, one of the addresses of its name."""
    at = str(Url(url.scheme, Address(host, url.address.port), url.prefix))
    if url.scheme == "http":
        return Endpoint(at, model.key)
    return Endpoint(at, model.key, client_context(model.ca), url.address.host)


async def read_some(response: aiohttp.ClientResponse, limit: int = _MAX_LISTING) -> bytes:
    try:
        return await response.content.readexactly(limit)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


async def _get(
    session: aiohttp.ClientSession, endpoint: Endpoint, host: str, path: str
) -> tuple[int, bytes]:
    async with (
        asyncio.timeout(CHECK_TIMEOUT_SECONDS),
        session.get(endpoint.url + path, **endpoint.options({"Host": host})) as response,
    ):
        return response.status, await read_some(response)


async def health(session: aiohttp.ClientSession, endpoint: Endpoint, host: str) -> str | None:
    """What is wrong, if anything. SGLang's /health generates a token, so /ready is asked first.

    Raises the error if it is our own shortage."""
    try:
        for path in ("/ready", "/health"):
            status, _ = await _get(session, endpoint, host, path)
            if not 400 <= status < 500 and status != 501:
                return f"{path} answers {status}" if status >= 500 else None
    except (aiohttp.ClientError, OSError) as error:
        if shortage(error):
            raise
        return describe(error)
    return None  # it has neither route, but it does answer


class Replica:
    def __init__(
        self,
        model: str,
        url: Url,
        host: str,
        endpoint: Endpoint,
        changed: Callable[["Replica", bool], None],
    ) -> None:
        self.model = model
        self.endpoint = endpoint
        self.pool = Pool(Address(host, url.address.port), endpoint)
        self.host = url.host_header
        self.prefix = url.prefix.encode()
        self.host_line = b" HTTP/1.1\r\nHost: %b\r\n" % self.host.encode()
        # uvicorn takes the scheme of its redirects from X-Forwarded-Proto.
        self.bases = tuple(f"{s}://{self.host}{url.prefix}".encode() for s in ("http", "https"))
        self.in_flight = 0
        self.requests = 0
        self.healthy = False
        self.problem: str | None = "not checked yet"
        self.served_names: tuple[str, ...] = ()
        self._changed = changed
        self._checked = False
        self._ejected = asyncio.Event()

    def eject(self, problem: str) -> None:
        was_healthy = self.healthy
        self.healthy = False
        self.problem = problem
        if was_healthy or not self._checked:
            self._checked = True
            logger.warning("replica is down: %s", problem, extra=self._fields())
            self.pool.trim(0)
            self._ejected.set()
            self._changed(self, was_healthy)

    async def monitor(self, session: aiohttp.ClientSession) -> None:
        failures = 0
        while True:
            self._ejected.clear()
            try:
                failures = await self._check(session, failures)
            except Exception as error:
                if not shortage(error):  # which tells nothing about the replica
                    raise
            self.pool.trim()
            pause = RECHECK_SECONDS * 2 ** min(failures - 1, 8) if failures else CHECK_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(pause, CHECK_SECONDS)):
                    await self._ejected.wait()
                await asyncio.sleep(RECHECK_SECONDS)

    async def _check(self, session: aiohttp.ClientSession, failures: int) -> int:
        """Takes and returns the count of failed checks in a row."""
        if problem := await health(session, self.endpoint, self.host):
            if failures + 1 >= FAILURES_TO_EJECT or not self.healthy:
                self.eject(problem)
            return failures + 1
        if not self.healthy:
            self.served_names = await self._names(session)
            self.healthy = self._checked = True
            self.problem = None
            logger.info("replica is up", extra=self._fields())
            self._changed(self, False)
        return 0

    async def _names(self, session: aiohttp.ClientSession) -> tuple[str, ...]:
        try:
            _, body = await _get(session, self.endpoint, self.host, "/v1/models")
            return tuple(card.id for card in msgspec.json.decode(body, type=_Listing).data)
        except (aiohttp.ClientError, OSError) as error:
            if shortage(error):
                raise
            return ()
        except (ValueError, RecursionError, msgspec.DecodeError):
            return ()

    def _fields(self) -> dict[str, str]:
        return {"model": self.model, "replica": self.endpoint.url}
