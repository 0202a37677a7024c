"""The links of the HTTP process: frames from gateways to rank 0, and back."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .. import protocol
from ..asgi import Receive, Refused, Send, check_ids
from ..protocol import (
    Closed,
    Drafts,
    FromGateway,
    GatewayHello,
    Message,
    Opened,
    ProtocolError,
    Refusal,
    Verdict,
    frame,
)
from .draft_table import MAX_BACKLOG, DraftTable
from .drafts import pack
from .engine import Engine

logger = logging.getLogger(__name__)

MAX_LINKS = 256
# Drafts passed on for a sequence between two of its steps. An engine's socket to its scheduler has
# no bound of its own, and the scheduler does not read it during a prefill.
DRAFTS_PER_STEP = 32


class Outgoing(Struct, frozen=True):
    """From a scheduler: frames to pass on to one link, and the sequences that they concern."""

    gateway: str
    link: int
    frames: bytes
    running: list[int]
    closed: list[int]


def outgoing(gateway: str, link: int, messages: Sequence[Message]) -> Outgoing:
    running = [m.sequence for m in messages if isinstance(m, Opened)]
    running += [c.sequence for m in messages if isinstance(m, Verdict) for c in m.commits]
    closed = [m.sequence for m in messages if isinstance(m, Closed)]
    return Outgoing(gateway, link, b"".join(map(frame, messages)), running, closed)


def take_outgoing(table: DraftTable) -> Iterator[Outgoing]:
    """Empties the table's outbox."""
    while table.outbox:
        gateway, messages = table.outbox.popitem()
        yield outgoing(gateway, table.links[gateway], messages)


def engine_hello(
    tokenizer: Any, vocab_size: int, widths: tuple[int, ...], local_length: int, never_waits: bool
) -> protocol.EngineHello:
    ids = tokenizer.encode(protocol.FINGERPRINT_TEXT, add_special_tokens=False)
    capabilities = {
        protocol.LOCAL_DRAFTS: local_length,
        protocol.NEVER_WAITS: never_waits,
        protocol.BRANCHES: not local_length,
    }
    return protocol.EngineHello(
        versions=protocol.VERSIONS,
        fingerprint=protocol.fingerprint(ids),
        vocab_size=vocab_size,
        widths=widths,
        capabilities=tuple(name for name, has in capabilities.items() if has),
        local_length=local_length,
    )


def log_fault(error: Exception) -> str:
    """Returns its cause, for `Links.fail`."""
    logger.error("SPECTRE turns speculation off after a fault", exc_info=error)
    return type(error).__name__


class Link:
    def __init__(self, number: int) -> None:
        self.number, self.gateway = number, ""
        self.backlog = bytearray()
        self.credit: dict[int, int] = {}  # by open sequence
        self.wake = asyncio.Event()
        self.ended = False
        self.may_wait = True

    def push(self, frames: bytes) -> None:
        if len(self.backlog) + len(frames) > MAX_BACKLOG:
            self.backlog.clear()
            self.end("too_slow", "the gateway does not read its verdicts")
        elif not self.ended:
            self.backlog += frames
            self.wake.set()

    def end(self, code: str = "", message: str = "") -> None:
        if code and not self.ended:
            self.backlog += frame(Refusal(code=code, message=message))
        self.ended = True
        self.wake.set()


class Links:
    def __init__(self, hello: protocol.EngineHello, engine: Engine, registry: Any = None) -> None:
        """`registry`: Prometheus's, for an engine that may keep its metrics in one process."""
        from prometheus_client import Counter  # only now has the engine chosen its metrics folder

        self.hello, self._engine = hello, engine
        self._links: dict[str, Link] = {}
        self._connections, self._numbers = 0, itertools.count()
        self._fault = ""
        self._faults = Counter(
            "spectre_plugin_faults", "Faults that turned speculation off", registry=registry
        )

    def deliver(self, output: Outgoing) -> None:
        try:
            link = self._links.get(output.gateway)
            # What was meant for an earlier link could open a sequence that is never closed.
            if link and link.number == output.link:
                link.credit.update(dict.fromkeys(output.running, DRAFTS_PER_STEP))
                for sequence in output.closed:
                    link.credit.pop(sequence, None)
                link.push(output.frames)
        except Exception as error:  # it would end the engine's loop, and the server with it
            self.fail(log_fault(error))

    def fail(self, cause: str) -> None:
        """Ends every link, now and later, so that no rank of any replica gets a draft again."""
        if self._fault:
            return
        self._faults.inc()
        self._fault = (
            f"a fault in the plugin ({cause}) turned speculation off until the engine restarts;"
            " its log has the traceback"
        )
        for link in self._links.values():
            link.end("disabled", self._fault)

    async def serve(self, receive: Receive, send: Send) -> None:
        if self._connections >= MAX_LINKS:
            raise Refused(429, "too_many_links", f"this engine already has {MAX_LINKS} links")
        link = Link(next(self._numbers))
        self._connections += 1
        writer = asyncio.create_task(self._write(link, send))
        reader = asyncio.create_task(self._read(link, receive))
        try:
            await asyncio.wait([reader, writer], return_when=asyncio.FIRST_COMPLETED)
            link.end()
            self._detach(link)
            await asyncio.wait([writer], timeout=protocol.SILENCE_SECONDS)
        finally:
            self._connections -= 1
            self._detach(link)
            reader.cancel()
            writer.cancel()

    def _detach(self, link: Link) -> None:
        if self._links.get(link.gateway) is link:
            del self._links[link.gateway]
            self._engine.link_changed(link.gateway, None)

    async def _read(self, link: Link, receive: Receive) -> None:
        try:
            async for message in _messages(receive):
                if link.ended:
                    return
                if isinstance(message, Drafts) and link.gateway:
                    self._pass_on(link, message)
                elif isinstance(message, GatewayHello) and not link.gateway:
                    self._attach(link, message)
                else:
                    raise ProtocolError("a link starts with a hello, and has only one")
        except Refused as refusal:
            link.end(refusal.code, str(refusal))
        except ProtocolError as error:
            link.end("protocol", str(error))
        except TimeoutError:
            link.end("silent", f"no frame came for {protocol.SILENCE_SECONDS:g} s")
        except Exception as error:
            self.fail(log_fault(error))

    def _attach(self, link: Link, hello: GatewayHello) -> None:
        protocol.common_version(hello.versions)
        if self._fault:
            raise Refused(503, "disabled", self._fault)
        if old := self._links.get(hello.gateway):
            old.end("replaced", "this gateway opened a newer link")
        link.gateway = hello.gateway
        # One that knows of no local drafter weighs a wait against plain decoding.
        link.may_wait = protocol.LOCAL_DRAFTS in hello.capabilities or not self.hello.local_length
        self._links[link.gateway] = link
        link.push(frame(self.hello))
        self._engine.link_changed(link.gateway, link.number)

    def _pass_on(self, link: Link, message: Drafts) -> None:
        newest = {}
        for draft in message.drafts:
            check_ids(draft.tokens, self.hello.vocab_size, "a draft")
            for branch in draft.branches:
                check_ids(branch.tokens, self.hello.vocab_size, "a branch")
            if link.credit.get(draft.sequence, 0) > 0:
                link.credit[draft.sequence] -= 1
                newest[draft.sequence] = draft if link.may_wait else replace(draft, wait=0.0)
        if newest:
            self._engine.offer(link.gateway, pack(newest.values()))

    async def _write(self, link: Link, send: Send) -> None:
        headers = [(b"content-type", protocol.LINK_CONTENT_TYPE.encode())]
        with contextlib.suppress(OSError):  # how some servers report a lost client
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            more = True
            while more:
                try:
                    async with asyncio.timeout(protocol.HEARTBEAT_SECONDS):
                        await link.wake.wait()
                except TimeoutError:
                    if link.gateway:
                        link.push(frame(Verdict()))
                if self._engine.stopping():
                    link.end("shutdown", "the engine is shutting down")
                link.wake.clear()
                body, more = bytes(link.backlog), not link.ended
                link.backlog.clear()
                await send({"type": "http.response.body", "body": body, "more_body": more})


async def _messages(receive: Receive) -> AsyncIterator[FromGateway]:
    frames, more = protocol.gateway_frames(), True
    while more:
        async with asyncio.timeout(protocol.SILENCE_SECONDS):
            event = await receive()
        more = event.get("more_body", False)
        for message in frames.feed(event.get("body", b"")):
            yield message
    if frames.incomplete and event["type"] == "http.request":
        raise ProtocolError("malformed frame: the body ends inside it")
