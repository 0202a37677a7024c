"""A connection whose packets vanish, against one whose engine is only slow."""

import asyncio
import ctypes
import socket
import struct
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.http import DRAFT_TIMEOUT, TCP_TIMEOUT_SECONDS, Api, impatient_socket

SO_ATTACH_FILTER, RETURN = 26, 0x06


def deafen(sock):
    """Its kernel drops all that arrives, and so acknowledges nothing."""
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
    sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket filters")
async def test_a_call_leaves_a_dead_connection_and_stays_on_a_slow_one():
    seen, over = [], asyncio.Event()

    async def handle(request):
        seen.append(request.path)
        if request.path == "/slow":
            await asyncio.sleep(TCP_TIMEOUT_SECONDS + 1)
        elif seen.count("/cut") == 1:
            deafen(request.transport.get_extra_info("socket"))
            await over.wait()
        return web.json_response(seen.count(request.path))

    connector = aiohttp.TCPConnector(socket_factory=impatient_socket)
    async with (
        RawTestServer(handle) as server,
        aiohttp.ClientSession(connector=connector) as session,
    ):
        endpoint = Endpoint(f"http://127.0.0.1:{server.port}")
        calls = (
            Api(session, endpoint).fetch(path, {}, int, DRAFT_TIMEOUT) for path in ("/cut", "/slow")
        )
        try:
            assert await asyncio.gather(*calls) == [2, 1]
        finally:
            over.set()
