"""One HTTP request on a connection from aiohttp's pool, written before any other callback runs.

`ClientSession.request` takes three times the CPU, and leaves the body to a task of its own. That
task runs after all the clients' events that have arrived, while a target waits for its drafts.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

import aiohttp
from aiohttp.http import StreamWriter

from spectre.gateway.failures.tasks import spawn

WRITE_BYTES = 128 << 10  # of a long body, at a time
WRITES_IN_A_ROW = 32  # before other tasks get a turn


@contextlib.asynccontextmanager
async def exchange(
    connector: aiohttp.BaseConnector,
    request: aiohttp.ClientRequest,
    headers: Mapping[str, str],
    body: Sequence[bytes],
    timeout: aiohttp.ClientTimeout,
) -> AsyncIterator[tuple[int, aiohttp.StreamReader]]:
    """Gives the reply's status and body. `request` is only read, so it can be used again."""
    size, all_headers = sum(map(len, body)), request.headers.copy()
    all_headers.update({**headers, "Content-Length": str(size)} if size else headers)
    connection = await connector.connect(request, [], timeout)
    upload = content = None
    try:
        protocol = connection.protocol
        assert protocol is not None
        protocol.set_response_params(read_until_eof=True)
        writer = StreamWriter(protocol, asyncio.get_running_loop())
        line = f"{request.method} {request.url.raw_path_qs} HTTP/1.1"
        await writer.write_headers(line, all_headers)
        if size > WRITE_BYTES:  # in a task, since the server may answer without reading all of it
            upload = spawn(_upload(writer, body), "upload")
        else:
            await writer.write_eof(b"".join(body))
        while (reply := await protocol.read())[0].code in (100, 102, 103):
            pass
        head, content = reply
        yield head.code, content
    finally:
        unsent = upload is not None and upload.cancel()
        if unsent or content is None:
            connection.close()
        connection.release()  # which closes it if some of the reply is unread


async def _upload(writer: StreamWriter, pieces: Sequence[bytes]) -> None:
    chunk = bytearray()
    writes = 0
    with contextlib.suppress(OSError, aiohttp.ClientError):  # the reader is told of it too
        for piece in pieces:
            for start in range(0, len(piece), WRITE_BYTES):
                if len(chunk) >= WRITE_BYTES:
                    await writer.write(bytes(chunk))
                    chunk.clear()
                    writes += 1
                    if writes % WRITES_IN_A_ROW == 0:
                        await asyncio.sleep(0)
                chunk += piece[start : start + WRITE_BYTES]
        await writer.write(bytes(chunk))
