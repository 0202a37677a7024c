"""One bounded HTTP call to an engine, in which every failure is a DrafterError."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, cast

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.base import DrafterError, DraftRejected
from spectre.gateway.engines.exchange import exchange
from spectre.gateway.failures.causes import describe

PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
DRAFT_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)  # a first call holds the prefill
LOAD_TIMEOUT = aiohttp.ClientTimeout(total=5)
MAX_REPLY = 16 << 20
ERROR_BYTES = 512  # that are read of an error's body
TCP_TIMEOUT_SECONDS = 2.5  # in which the other host's kernel acknowledges nothing
_TCP_OPTIONS = {
    "TCP_USER_TIMEOUT": int(1000 * TCP_TIMEOUT_SECONDS),  # for the handshake too
    "TCP_KEEPIDLE": 1,  # so that there is something to acknowledge while a reply is awaited
    "TCP_KEEPINTVL": 1,
}

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class NotOffered(DrafterError):
    """The server is up, but has no such route for us, or means something else by it."""


class KeyRefused(NotOffered):
    """A status 401 or 403."""


REFUSALS = DraftRejected, NotOffered


class _ErrorWithBody(DrafterError):
    """`start` is that of the reply's body, which may quote a prompt: never show it."""

    def __init__(self, text: str, start: bytes) -> None:
        super().__init__(text)
        self.start = start


class ServerFault(_ErrorWithBody):
    """A status 500."""


class BadRequest(_ErrorWithBody, DraftRejected):
    """A status 400."""


@dataclass(frozen=True, slots=True)
class Encoded:
    """The value of one of a body's fields, as JSON in pieces that sequences may share.

    A long one is never joined: that would copy a prompt for each of its samples.
    """

    pieces: Sequence[bytes]


def impatient_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """For links and draft calls. TCP doubles its pause with each loss, so a connection that sits
    out a partition stays silent for up to as long again; a new one is quicker. An engine that is
    only slow keeps its connections, since its kernel answers for it."""
    sock = socket.socket(*address[:3])
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return sock


class Api:
    """One engine's routes, as the gateway calls them on its own behalf."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self.session, self.endpoint = session, endpoint
        self._requests: dict[tuple[str, str], aiohttp.ClientRequest] = {}  # by method and path

    async def fetch(
        self,
        path: str,
        body: object,
        shape: type[T],
        timeout: aiohttp.ClientTimeout = PROBE_TIMEOUT,
        headers: dict[str, str] | None = None,
    ) -> T:
        """A GET where `body` is None, else a POST. The reply is JSON of that shape."""
        reply = await self.read(path, body, timeout, headers)
        try:
            try:
                return msgspec.json.decode(reply, type=shape)
            except UnicodeDecodeError:  # a draft may end inside a character
                return msgspec.json.decode(reply.decode(errors="replace"), type=shape)
        except (msgspec.DecodeError, RecursionError):
            raise NotOffered(f"{path} did not answer as expected: not this route's JSON") from None

    async def field(
        self,
        path: str,
        body: object,
        name: str,
        shape: type[T],
        timeout: aiohttp.ClientTimeout = PROBE_TIMEOUT,
    ) -> T:
        """As `fetch`, for a reply of which only one field is read."""
        reply = await self.fetch(path, body, _object_with(name, cast(Any, shape)), timeout)
        return cast(T, getattr(reply, name))

    async def read(
        self,
        path: str,
        body: object,
        timeout: aiohttp.ClientTimeout = PROBE_TIMEOUT,
        headers: dict[str, str] | None = None,
    ) -> bytearray:
        try:
            pieces = [] if body is None else _json(body)
        except UnicodeEncodeError:
            raise DraftRejected(f"{path} cannot be sent text that is not valid Unicode") from None
        try:
            async with asyncio.timeout(timeout.total):
                try:
                    return await self._read_once(path, pieces, timeout, headers or {})
                except aiohttp.ClientConnectorError:
                    raise
                except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
                    # Engines close a kept connection after 5 s, and may do so just as we use it.
                    return await self._read_once(path, pieces, timeout, headers or {})
        except TimeoutError:
            raise DrafterError(f"{path} gave no answer in time") from None
        except (HttpProcessingError, aiohttp.ClientPayloadError):  # these quote the reply
            raise DrafterError(f"{path} answered with broken HTTP") from None
        except (aiohttp.ClientError, OSError) as error:
            raise DrafterError(f"{path} cannot be reached: {describe(error)}") from None

    async def _read_once(
        self, path: str, body: list[bytes], timeout: aiohttp.ClientTimeout, headers: dict[str, str]
    ) -> bytearray:
        if (connector := self.session.connector) is None:
            raise DrafterError(f"{path} was not called: the gateway is stopping")
        request = self._request("POST" if body else "GET", path)
        async with exchange(connector, request, headers, body, timeout) as (status, content):
            if status in (400, 500):
                kind = BadRequest if status == 400 else ServerFault
                raise kind(f"{path} answered {status}", await _start_of(content))
            if status != 200:
                raise _refusal(path, status)
            reply = bytearray()
            while chunk := await content.readany():
                reply += chunk
                if len(reply) > MAX_REPLY:
                    raise DrafterError(f"{path} answered with over {MAX_REPLY} bytes")
            return reply

    def _request(self, method: str, path: str) -> aiohttp.ClientRequest:
        if (method, path) not in self._requests:
            options = self.endpoint.options({"Content-Type": "application/json"})
            del options["allow_redirects"]
            url, loop = URL(self.endpoint.url + path), asyncio.get_running_loop()
            self._requests[method, path] = aiohttp.ClientRequest(method, url, loop=loop, **options)
        return self._requests[method, path]


def positive(value: object) -> int | None:
    """A size that a server states, where it can be one."""
    return value if type(value) is int and 0 < value < 1 << 40 else None


@cache
def _object_with(name: str, shape: type) -> type[msgspec.Struct]:
    return msgspec.defstruct("Reply", [(name, shape)])


def _json(body: object) -> list[bytes]:
    if isinstance(body, dict):
        for name, value in body.items():
            if isinstance(value, Encoded):
                others = msgspec.json.encode({key: body[key] for key in body if key != name})
                return [others[:-1], b',"%s":' % name.encode(), *value.pieces, b"}"]
    return [msgspec.json.encode(body)]


async def _start_of(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readexactly(ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


def _refusal(path: str, status: int) -> DrafterError:
    """The body is left unread: engines quote the prompt in it."""
    text = f"{path} answered {status}"
    if status in (413, 422):
        return DraftRejected(text)
    if status in (401, 403):
        return KeyRefused(f"{text}: set this model's key")
    return NotOffered(text) if status in (404, 405, 501) or status < 400 else DrafterError(text)
