"""What real connections raise, and the words that the status has for it."""

import asyncio
import socket

import aiohttp
import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.failures.causes import describe


async def cause_of(url):
    async with aiohttp.ClientSession() as session:
        with pytest.raises((aiohttp.ClientError, OSError)) as caught:
            async with session.get(url) as response:
                await response.read()
    return describe(caught.value)


@pytest.mark.parametrize(
    ("scheme", "reply", "cause"),
    [
        ("http", b"", "it closed the connection"),
        ("http", b"A secret\r\n\r\n", "its answer is not valid HTTP"),
        ("http", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc", "its answer was cut short"),
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "TLS failed"),
    ],
)
async def test_a_server_that_misbehaves(scheme, reply, cause):
    async def answer(reader, writer):
        await reader.read(1 << 16)
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        assert (await cause_of(f"{scheme}://127.0.0.1:{port}")).startswith(cause)


async def test_a_server_that_is_down():
    assert await cause_of(f"http://127.0.0.1:{free_port()}") == "connection refused"


def test_no_exception_is_quoted():
    assert describe(socket.gaierror(socket.EAI_NONAME, "A secret")) == "its name has no address"
    for error in (KeyError("A secret"), OSError("A secret"), aiohttp.InvalidURL("A secret")):
        assert "secret" not in describe(error)
