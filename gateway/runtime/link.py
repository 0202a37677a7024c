"""The gateway's end of a link: one full-duplex POST to a target's /verify_tokens."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from spectre.engine_patches import protocol
from spectre.engine_patches.protocol import (
    Closed,
    Draft,
    Drafts,
    EngineHello,
    Opened,
    ProtocolError,
    Refusal,
    Verdict,
    frame,
)
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.failures.causes import describe

MAX_BACKLOG = 8 << 20  # bytes that the engine may leave unread
DRAFTS_PER_FRAME = 256  # keeps a frame under the engine's limit
FRAMES_AT_ONCE = 64  # of a backlog, after which other tasks get a turn


class LinkError(Exception):
    """`code` is unreachable, no_plugin, unauthorized, protocol or disabled."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Announced(Opened, frozen=True, kw_only=True, tag="opened"):
    """Its prompt is still encoded, since the gateway may hold it already or have no room for it."""

    prompt: msgspec.Raw  # type: ignore[assignment]


_Incoming = EngineHello | Announced | Verdict | Closed | Refusal


class Link:
    hello: EngineHello
    _response: aiohttp.ClientResponse

    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._frames: protocol.FrameReader[_Incoming] = protocol.FrameReader(
            msgspec.msgpack.Decoder(_Incoming), protocol.MAX_ENGINE_FRAME
        )
        self._inbox: list[_Incoming] = []

    def send(self, drafts: tuple[Draft, ...]) -> None:
        """Writes to the socket at once. Through aiohttp, clients' events could come first."""
        connection = self._response.connection
        if not (connection and connection.transport) or connection.transport.is_closing():
            return
        for at in range(0, len(drafts), DRAFTS_PER_FRAME):
            data = frame(Drafts(drafts=drafts[at : at + DRAFTS_PER_FRAME]))
            connection.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        if connection.transport.get_write_buffer_size() > MAX_BACKLOG:
            connection.transport.abort()

    def abort(self) -> None:
        """`receive` then raises."""
        self._response.close()

    async def receive(self) -> list[Announced | Verdict | Closed]:
        """All the messages that have arrived; at least one."""
        await self._fill()
        messages, self._inbox = self._inbox, []
        return [m for m in map(_unless_refusal, messages) if not isinstance(m, EngineHello)]

    async def _fill(self) -> None:
        while not self._inbox:
            async with asyncio.timeout(protocol.SILENCE_SECONDS):
                data = await self._response.content.readany()
            if not data:
                raise LinkError("unreachable", "the engine closed the link")
            for message in self._frames.feed(data):
                self._inbox.append(message)
                if len(self._inbox) % FRAMES_AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def _greet(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        await self._fill()
        hello = _unless_refusal(self._inbox.pop(0))
        if not isinstance(hello, EngineHello):
            raise ProtocolError("the link did not start with a hello")
        protocol.common_version(hello.versions)
        self.hello = hello

    async def _body(self) -> AsyncIterator[bytes]:
        """Each is written as one whole chunk, so `send` can put its own between them."""
        hello = protocol.GatewayHello(
            versions=protocol.VERSIONS, gateway=self._gateway, capabilities=(protocol.LOCAL_DRAFTS,)
        )
        yield frame(hello)
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            yield frame(Drafts())


@asynccontextmanager
async def connect(
    session: aiohttp.ClientSession, endpoint: Endpoint, gateway: str
) -> AsyncIterator[Link]:
    """Every way in which the link fails, now or later, comes out as a LinkError."""
    link = Link(gateway)
    headers = {"Content-Type": protocol.LINK_CONTENT_TYPE}
    try:
        if key := protocol.link_key():
            headers["Authorization"] = f"Bearer {key}"
    except ValueError as error:
        raise LinkError("unauthorized", str(error)) from None
    try:
        async with asyncio.timeout(protocol.SILENCE_SECONDS):
            response = await session.post(
                endpoint.url + protocol.PATH,
                data=link._body(),
                timeout=aiohttp.ClientTimeout(),
                **endpoint.options(headers),
            )
        try:
            _check_status(response)
            await link._greet(response)
            yield link
        finally:
            response.close()
    except ProtocolError as error:
        raise LinkError("protocol", str(error)) from None
    except TimeoutError:
        raise LinkError("unreachable", "the engine has gone silent") from None
    except (aiohttp.ClientError, OSError) as error:
        raise LinkError("unreachable", f"the engine cannot be reached: {describe(error)}") from None


async def probe_link(session: aiohttp.ClientSession, endpoint: Endpoint) -> EngineHello:
    async with connect(session, endpoint, secrets.token_urlsafe(12)) as link:
        return link.hello


def _check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status in (401, 403):
        raise LinkError(
            "unauthorized",
            f"{protocol.PATH} refuses the gateway's key: give this model the engine's API key, or"
            f" set the same {protocol.LINK_KEY_VARIABLE} on both sides",
        )
    if status == 429 or status >= 500:
        raise LinkError("unreachable", f"{protocol.PATH} answered {status}")
    if status != 200 or response.content_type != protocol.LINK_CONTENT_TYPE:
        raise LinkError(
            "no_plugin",
            f"it has no {protocol.PATH}: install spectre-gateway beside SGLang or vLLM and start"
            " the engine with SPECTRE_TARGET=1 (the URL has to be an engine's or an"
            " sglang-router's)",
        )


def _unless_refusal(message: _Incoming) -> EngineHello | Announced | Verdict | Closed:
    if isinstance(message, Refusal):
        passing = message.code in ("shutdown", "silent", "too_slow", "replaced")
        code = (
            "unreachable" if passing else "disabled" if message.code == "disabled" else "protocol"
        )
        raise LinkError(code, f"the engine ended the link: {ascii(message.message[:300])[1:-1]}")
    return message
