"""An engine and a client that speak HTTP byte by byte, so that a test sees and sets every byte."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from benchmarks.harness.servers import until_async

PATIENCE = 30  # seconds before a wait counts as a hang
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def answer(body=b"{}", status=200, headers=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


async def until(condition):
    return await until_async(condition, PATIENCE, interval=0.005)


@dataclass
class Message:
    line: bytes
    headers: list
    body: bytes = b""

    def all(self, name):
        return [v.decode("latin-1") for k, v in self.headers if k.lower() == name.encode()]

    def get(self, name):
        return next(iter(self.all(name)), None)

    @property
    def status(self):
        return int(self.line.split()[1])

    @property
    def target(self):
        return self.line.split()[1].decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """The status and code of one of the gateway's own errors, whose shape is checked too."""
        assert self.get("content-type") == "application/json"
        assert set(self.json["error"]) == {"message", "type", "param", "code"}
        return self.status, self.json["error"]["code"]


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    request: Message | None = None

    async def send(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def head(self):
        async with asyncio.timeout(PATIENCE):
            line, *lines = (await self.reader.readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n")
        pairs = (each.partition(b":") for each in lines)
        return Message(line, [(name, value.strip()) for name, _, value in pairs])

    async def chunk(self):
        async with asyncio.timeout(PATIENCE):
            size = int(await self.reader.readuntil(b"\r\n"), 16)
            return (await self.reader.readexactly(size + 2))[:-2]

    async def message(self):
        message = await self.head()
        if message.get("transfer-encoding"):
            pieces = []
            while piece := await self.chunk():
                pieces.append(piece)
            message.body = b"".join(pieces)
        else:
            async with asyncio.timeout(PATIENCE):
                message.body = await self.reader.readexactly(
                    int(message.get("content-length") or 0)
                )
        return message

    async def rest(self):
        async with asyncio.timeout(PATIENCE):
            return await self.reader.read()

    async def closed(self):
        with contextlib.suppress(ConnectionError):
            await self.rest()

    def close(self):
        self.writer.transport.abort()


def request(path="/v1/chat/completions", body=None, headers=None, method=None, version="1.1"):
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    headers = list(headers.items() if isinstance(headers, dict) else headers or ())
    if body is not None:
        headers.append(("Content-Length", len(body)))
    method = method or ("GET" if body is None else "POST")
    lines = "".join(f"{name}: {value}\r\n" for name, value in [("Host", "front"), *headers])
    return f"{method} {path} HTTP/{version}\r\n{lines}\r\n".encode("latin-1") + (body or b"")


@dataclass
class Front:
    """A client of one port."""

    port: int
    ssl: object = None
    opened: list = field(default_factory=list)

    async def connect(self):
        streams = await asyncio.open_connection("127.0.0.1", self.port, ssl=self.ssl)
        self.opened.append(Connection(*streams))
        return self.opened[-1]

    async def begin(self, *args, **kwargs):
        connection = await self.connect()
        await connection.send(request(*args, **kwargs))
        return connection

    async def ask(self, *args, **kwargs):
        connection = await self.begin(*args, **kwargs)
        try:
            return await connection.message()
        finally:
            connection.close()

    async def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families as parse

        families = parse((await self.ask("/spectre/metrics")).body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def close(self):
        for connection in self.opened:
            connection.close()


class Engine:
    """Answers with `reply`. While that is None, the test takes each connection with `next`."""

    def __init__(self, name="engine", host="127.0.0.1", port=0, ssl=None):
        self.name, self.host, self.port, self.ssl = name, host, port, ssl
        self.reply = answer({"from": name})
        self.routes = {
            "/ready": answer(),
            "/verify_tokens": answer(status=404),
            "/server_info": answer(status=404),
            "/v1/models": answer({"data": [{"id": f"org/{name}", "max_model_len": 2048}]}),
        }
        self.seen = []  # clients' requests
        self.probes = []  # the gateway's own
        self.connections = []
        self._held = asyncio.Queue()

    @property
    def url(self):
        return f"{'https' if self.ssl else 'http'}://{self.host}:{self.port}"

    async def start(self):
        self._server = await asyncio.start_server(
            self._serve, self.host, self.port, ssl=self.ssl, backlog=1024, limit=1 << 18
        )
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def stop(self):
        self._server.close()
        for connection in self.connections:
            connection.close()

    async def next(self):
        async with asyncio.timeout(PATIENCE):
            return await self._held.get()

    async def _serve(self, reader, writer):
        connection = Connection(reader, writer)
        self.connections.append(connection)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                message = connection.request = await connection.message()
                if message.get("x-forwarded-for"):
                    self.seen.append(message)
                    reply = self.reply
                else:
                    self.probes.append(message)
                    reply = self.routes.get(message.target, answer(status=404))
                if reply is None:
                    return self._held.put_nowait(connection)
                await connection.send(reply(message) if callable(reply) else reply)
        writer.close()
