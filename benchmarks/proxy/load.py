"""Load: wrk for whole answers, and a client that only counts tokens for streams."""

import asyncio
import contextlib
import http.client
import json
import select
import socket
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple, cast

from benchmarks.proxy.backend import TOKEN, chat
from benchmarks.proxy.servers import CHAT, HEADERS, Server, program, raw_request

STREAM_TOKENS = 1000
TURN_STREAMS = 16
SILENCE_SECONDS = 30
_TOKEN = TOKEN.encode()
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_WRK = """
wrk.method = "POST"
wrk.body = [[%b]]
function done(summary, latency)
    local e = summary.errors
    io.write(string.format("[%%d, %%d, %%d, %%d, %%d]\\n", summary.requests, summary.duration,
        latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status))
end
"""


class Rate(NamedTuple):
    per_second: float
    cpu_microseconds: float  # the proxy's, for each one
    busy: float  # share of the proxy's core; well under 1, the load is the limit and not the proxy


class Requests(NamedTuple):
    rate: Rate
    p50_ms: float
    p99_ms: float


def _rate(count: int, seconds: float, cpu: float) -> Rate:
    if not count:
        raise SystemExit("nothing arrived in a whole measurement")
    return Rate(count / seconds, cpu / count * 1e6, cpu / seconds)


def requests(server: Server, connections: int, seconds: int, folder: Path) -> Requests:
    script = folder / "wrk.lua"
    script.write_bytes(_WRK.encode() % chat(64, stream=False))
    flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", str(script)]
    flags += [f"-H{name}: {value}" for name, value in HEADERS.items()]
    before = server.cpu_seconds()
    output = subprocess.check_output([program("wrk"), *flags, server.url + CHAT])
    count, microseconds, p50, p99, errors = json.loads(output.splitlines()[-1])
    if errors:
        raise SystemExit(f"{errors} requests failed:\n{server.log.read_text()[-2000:]}")
    rate = _rate(count, microseconds / 1e6, server.cpu_seconds() - before)
    return Requests(rate, p50 / 1e3, p99 / 1e3)


def latency(connections: list[socket.socket], requests: int = 50) -> float:
    """The median, of one request at a time."""
    request, (connection, *_) = raw_request(chat(64, stream=False)), connections

    def seconds() -> float:
        start = time.perf_counter()
        connection.sendall(request)
        answer = http.client.HTTPResponse(connection)
        answer.begin()
        if not answer.read() or answer.status != 200:
            raise SystemExit(f"a request failed with {answer.status}")
        return time.perf_counter() - start

    return statistics.median(seconds() for _ in range(requests))


def flood_seconds(connections: list[socket.socket]) -> float:
    """For a stream on each connection, whose events the backend writes as fast as it can."""
    request, start = raw_request(chat(STREAM_TOKENS, stream=True, step=0)), time.perf_counter()
    unfinished = {connection: bytearray() for connection in connections}
    for connection in connections:
        connection.sendall(request)
    while unfinished:
        if not (readable := select.select(unfinished, [], [], SILENCE_SECONDS)[0]):
            raise SystemExit("a stream did not end")
        for connection in readable:
            unfinished[connection] += (data := connection.recv(1 << 16))
            ended = not data or unfinished[connection].endswith(_LAST_CHUNK)
            if ended and unfinished.pop(connection).count(_TOKEN) != STREAM_TOKENS:
                raise SystemExit("a stream was cut")
    return time.perf_counter() - start


def in_turns(
    sides: list[Server], measure: Callable[[list[socket.socket]], float], rounds: int = 300
) -> list[tuple[float, ...]]:
    """The sides' figures in each round. A round takes milliseconds, so that the machine's drift,
    which hides a difference of 10% between runs of a second, hits all sides alike."""
    figures: list[list[float]] = [[] for _ in sides]
    with contextlib.ExitStack() as stack:

        def connect(side: Server) -> socket.socket:
            return stack.enter_context(socket.create_connection(("127.0.0.1", side.port)))

        connections = [[connect(side) for _ in range(TURN_STREAMS)] for side in sides]
        for number in range(rounds):
            for its, own in list(zip(connections, figures, strict=True))[:: (-1) ** number]:
                own.append(measure(its))
    return list(zip(*figures, strict=True))


class Stream(asyncio.Protocol):
    """A connection that asks again as soon as its answer ends."""

    transport: asyncio.Transport

    def __init__(self, body: bytes) -> None:
        self._request, self._last = raw_request(body), b""
        self.tokens = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.tokens += data.count(_TOKEN)
        self._last = (self._last + data[-7:])[-7:]
        if self._last == _LAST_CHUNK:
            self.transport.write(self._request)


@contextlib.asynccontextmanager
async def streams(server: Server, count: int, step: float) -> AsyncIterator[list[Stream]]:
    """Open streams, each of which has had a token."""
    body, opened = chat(STREAM_TOKENS, stream=True, step=step), []
    connect = asyncio.get_running_loop().create_connection
    try:
        for _ in range(count):
            opened.append((await connect(lambda: Stream(body), "127.0.0.1", server.port))[1])
        async with asyncio.timeout(60):
            while not all(stream.tokens for stream in opened):
                await asyncio.sleep(0.01)
        yield opened
        if any(stream.transport.is_closing() for stream in opened):
            raise SystemExit(f"a stream was cut:\n{server.log.read_text()[-2000:]}")
    finally:
        for stream in opened:
            stream.transport.abort()


async def events(server: Server, opened: list[Stream], seconds: float) -> Rate:
    def reading() -> tuple[int, float, float]:
        return sum(stream.tokens for stream in opened), time.monotonic(), server.cpu_seconds()

    before = reading()
    await asyncio.sleep(seconds)
    after = reading()
    return _rate(after[0] - before[0], after[1] - before[1], after[2] - before[2])


def judge(targets: dict[str, bool]) -> int:
    print()
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1
