"""The HTTP client of draft calls, against a server that is scripted byte by byte."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest

from benchmarks.harness.servers import until_async
from spectre.engine_patches import draft_protocol as wire
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.base import DrafterError, DraftRejected
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.sglang_plugin import PluginDrafter
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.speculation.drafts import DraftRequest

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7"


@contextlib.asynccontextmanager
async def served(*replies):
    """Each request gets the next reply once its head is in. Gives the API and the connections."""
    replies, connections = iter(replies), []

    class Server(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.received = transport, b""
            connections.append(self)

        def data_received(self, data):
            self.received += data
            if b" HTTP/1.1\r\n" in data:
                self.transport.write(reply := next(replies))
                if b" 413 " in reply:
                    self.transport.pause_reading()

    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1")
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/prefix"
    async with aiohttp.ClientSession() as session:
        try:
            yield Api(session, Endpoint(url, "key")), connections
        finally:
            server.close()
            for connection in connections:
                connection.transport.abort()


async def test_a_call_is_on_the_wire_before_any_other_callback_runs():
    async with served(OK, OK) as (api, connections):
        await api.read("/path", None)
        call = spawn(api.fetch("/path", [1, 2], int), "call", eager=True)
        with connections[0].transport.get_extra_info("socket").dup() as theirs:
            theirs.settimeout(60)  # this blocks the event loop
            assert theirs.recv(4096, socket.MSG_PEEK).endswith(b"\r\n\r\n[1,2]")
            theirs.setblocking(False)
        assert await call == 7


async def test_requests_share_a_connection_and_no_headers():
    async with served(OK, b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK, OK) as (api, connections):
        assert await api.fetch("/path", "first", int, headers={"X-Rank": "1"}) == 7
        assert await api.fetch("/path", 2, int) == 7
        assert await api.fetch("/path?a=b", None, int) == 7
    (connection,) = connections
    _, first, second, third = connection.received.split(b" /prefix/path")
    assert b"X-Rank: 1\r\n" in first and b"Content-Length: 7\r\n" in first
    assert b"X-Rank" not in second and b"Content-Length: 1\r\n" in second
    assert third.startswith(b"?a=b ") and b"Content-Length" not in third
    assert connection.received.count(b"Authorization: Bearer key\r\n") == 3


@pytest.mark.parametrize(("sent", "opened"), [(100, 1), (99, 2)])
async def test_after_a_refusal_a_connection_is_used_again_only_if_all_of_it_came(sent, opened):
    unfinished = b"HTTP/1.1 503 Busy\r\nContent-Length: 100\r\n\r\n"
    async with served(unfinished + b" " * sent, OK) as (api, connections):
        with pytest.raises(DrafterError, match="503"):
            await api.read("/path", 1)
        assert await api.fetch("/path", 1, int) == 7
    assert len(connections) == opened


async def test_the_connection_of_a_cancelled_call_is_not_used_again():
    async with served(b"", OK) as (api, connections):
        call = asyncio.create_task(api.read("/path", 1))
        await until_async(lambda: connections and connections[0].received)
        call.cancel()
        await asyncio.wait([call])
        assert await api.fetch("/path", 1, int) == 7
    assert len(connections) == 2


async def test_a_refusal_is_read_while_a_long_body_is_not():
    async with served(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n", OK) as (api, _):
        with pytest.raises(DraftRejected, match="413"):
            await api.read("/path", "a" * (32 << 20))
        assert await api.fetch("/path", 1, int) == 7


async def test_a_call_after_the_session_has_closed_is_a_drafter_error():
    async with served() as (api, _):
        pass
    with pytest.raises(DrafterError, match="stopping"):
        await api.read("/path", None)


async def test_the_parts_of_a_large_call_are_in_flight_together():
    both = asyncio.Barrier(2)

    class Route:
        async def call(self, call, _):
            await both.wait()
            return wire.Reply(1, [wire.Drafted((update.tokens[-1],)) for update in call.updates])

    drafter, sequences = PluginDrafter(Route(), 1 << 20, None, 0), range(wire.MAX_STREAMS + 1)
    for sequence in sequences:
        drafter.open(sequence, [sequence], None)
    async with asyncio.timeout(60):
        results = await drafter.draft([DraftRequest.of(each, (), 1) for each in sequences])
    assert [result.tokens for result in results] == [(each,) for each in sequences]
