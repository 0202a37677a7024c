"""Three network namespaces, and a wire from the gateway's to each of the other two.

The namespaces have no names: the kernel removes each with its last process, socket and device,
however the benchmark ends. Nothing changes in the namespace that the benchmark starts in.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp

from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.terminal import ToolError

CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
ADDRESSES = {"gateway": "192.0.2.1", "target": "192.0.2.2", "tail": "192.0.2.3"}
WIRES = ("target", "tail")
_THIS_THREAD = "/proc/thread-self/ns/net"
_LIBC = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        cause = os.strerror(ctypes.get_errno())
        raise ToolError(f"cannot make or enter a network namespace ({cause}): run this as root")


def _ip(words: str) -> None:
    try:
        subprocess.run(["ip", *words.split()], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolError(f"this needs iproute2's `ip`: {error}") from None


class Hosts:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._home = self._open(_THIS_THREAD, os.O_RDONLY)
        self._spaces = {name: self._make() for name in ADDRESSES}
        ends = [
            self._device(here, there)
            for name in WIRES
            for here, there in (("gateway", name), (name, "gateway"))
        ]
        command = [sys.executable, str(Path(__file__).with_name("wires.py")), *map(str, ends)]
        relay = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=ends, bufsize=0)
        self._relay = stack.enter_context(relay)

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Sockets and processes that are made here stay there. Await nothing meanwhile."""
        _check(_LIBC.setns(self._spaces[name], CLONE_NEWNET))
        try:
            yield
        finally:
            _check(_LIBC.setns(self._home, CLONE_NEWNET))

    def shape(self, delay: float, loss: float = 0.0, cut: str | None = None) -> None:
        """`delay`: seconds each way. `cut`: the host whose wire carries nothing."""
        losses = [1.0 if name == cut else loss for name in WIRES]
        assert self._relay.stdin
        self._relay.stdin.write(json.dumps([delay, losses]).encode() + b"\n")

    def client(self) -> aiohttp.ClientSession:
        """On the gateway's host."""
        connector = aiohttp.TCPConnector(
            limit=0, force_close=True, socket_factory=lambda _: self._socket("gateway")
        )
        timeout = aiohttp.ClientTimeout(total=None, sock_read=120)
        return aiohttp.ClientSession(connector=connector, timeout=timeout)

    @contextlib.asynccontextmanager
    async def forward(self, name: str, port: int) -> AsyncIterator[None]:
        """Gives that host a server that runs outside, on the loopback port of the same number."""
        writers: set[asyncio.StreamWriter] = set()

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection(machine.HOST, port)
                writers.add(far_writer)
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
                writers.discard(far_writer)

        sock = self._socket(name)
        sock.bind((ADDRESSES[name], port))
        server = await asyncio.start_server(serve, sock=sock)
        try:
            yield
        finally:
            server.close()
            for writer in writers:
                writer.close()

    def _socket(self, name: str) -> socket.socket:
        with self.inside(name):  # asyncio turns Nagle's delay off only if the protocol is named
            return socket.socket(proto=socket.IPPROTO_TCP)

    def _open(self, path: str, flags: int) -> int:
        try:
            descriptor = os.open(path, flags)
        except OSError as error:
            raise ToolError(f"cannot open {path}: {error.strerror}") from None
        self._stack.callback(os.close, descriptor)
        return descriptor

    def _make(self) -> int:
        _check(_LIBC.unshare(CLONE_NEWNET))
        try:
            _ip("link set lo up")
            return self._open(_THIS_THREAD, os.O_RDONLY)
        finally:
            _check(_LIBC.setns(self._home, CLONE_NEWNET))

    def _device(self, here: str, there: str) -> int:
        with self.inside(here):
            device = self._open("/dev/net/tun", os.O_RDWR)
            request = struct.pack("16sH22x", f"to-{there}".encode(), IFF_TUN | IFF_NO_PI)
            fcntl.ioctl(device, TUNSETIFF, request)
            _ip(f"address add {ADDRESSES[here]} peer {ADDRESSES[there]} dev to-{there}")
            _ip(f"link set dev to-{there} up")
        return device


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
