"""A scripted chat engine that costs far less than any proxy: `python -m ...backend PORT`.

Like a real engine it decodes in steps, and a step writes one event to each open stream. The prompt,
which every proxy passes on, starts with the seconds between steps and a token's length.
"""

import asyncio
import json
import re
import sys
from functools import cache
from typing import cast

import msgspec
import uvloop

MODEL = "scripted"
TOKEN = "~"  # occurs nowhere else in an answer, so a client counts tokens without parsing

_LENGTH = re.compile(rb"\r\ncontent-length: *([0-9]+)", re.IGNORECASE)
_SCRIPT = re.compile(rb"step=(\S+) length=(\S+)")
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


class _Request(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1
    max_completion_tokens: int = 0  # as sglang-router renames it

    @property
    def tokens(self) -> int:
        return self.max_completion_tokens or self.max_tokens


_decode = msgspec.json.Decoder(_Request).decode


def chat(tokens: int, stream: bool, step: float = 0.0, length: int = 1) -> bytes:
    """The body of a request, with a prompt of about 1 KB."""
    prompt = f"step={step} length={length} " + "Why is the sky blue at noon and red at dusk? " * 22
    messages = [{"role": "user", "content": prompt}]
    fields = {"max_tokens": tokens, "stream": stream}
    return json.dumps({"model": MODEL, "messages": messages, **fields}).encode()


def _completion(kind: str, choice: dict[str, object], **more: object) -> bytes:
    fields = {"id": "0" * 32, "object": kind, "created": 1, "model": MODEL}
    return msgspec.json.encode({**fields, "choices": [{"index": 0, **choice}], **more})


def _sized(body: bytes, status: bytes = b"200 OK") -> bytes:
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


@cache
def _event(length: int) -> bytes:
    choice = {"delta": {"content": TOKEN.ljust(length, "a")}, "finish_reason": None}
    return _chunk(_completion("chat.completion.chunk", dict(choice)))


@cache
def _whole(tokens: int) -> bytes:
    message = {"role": "assistant", "content": f"{TOKEN}abc" * tokens}
    usage = {"prompt_tokens": 250, "completion_tokens": tokens, "total_tokens": 250 + tokens}
    choice: dict[str, object] = {"message": message, "finish_reason": "length"}
    return _sized(_completion("chat.completion", choice, usage=usage))


_ENDING = (
    _chunk(_completion("chat.completion.chunk", {"delta": {}, "finish_reason": "length"}))
    + _chunk(b"[DONE]")
    + b"0\r\n\r\n"
)
_FACTS = _sized(json.dumps({"model_path": MODEL, "served_model_name": MODEL}).encode())
_FIXED = {
    b"/v1/models": _sized(json.dumps({"data": [{"id": MODEL, "object": "model"}]}).encode()),
    **dict.fromkeys([b"/ready", b"/health"], _sized(b"{}")),
    **dict.fromkeys([b"/server_info", b"/model_info"], _FACTS),
}


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, batches: "dict[float, set[Connection]]") -> None:
        self._batches = batches  # by the seconds between their steps
        self._buffer = self._event = b""
        self._batch: set[Connection] = set()
        self._left = 0
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._batch.discard(self)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head, complete, body = self._buffer.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if complete and len(body) >= (int(length[1]) if length else 0):
            self._buffer = b""
            self._answer(head.split(b" ", 2)[1], body)

    def _answer(self, path: bytes, body: bytes) -> None:
        if path == b"/streams":
            self.transport.write(_sized(b"%d" % sum(map(len, self._batches.values()))))
        elif path in _FIXED:
            self.transport.write(_FIXED[path])
        elif path != b"/v1/chat/completions":
            self.transport.write(_sized(b"{}", b"404 Not Found\r\nconnection: close"))
            self.transport.close()
        elif (request := _decode(body)).stream:
            self._join(request.tokens, *map(float, _SCRIPT.findall(body)[0]))
        else:
            self.transport.write(_whole(request.tokens))

    def _join(self, tokens: int, step: float, length: float) -> None:
        if step not in self._batches:
            self._batches[step] = set()
            asyncio.get_running_loop().call_later(step, _step, self._batches, step)
        self._event, self._left = _event(int(length)), tokens
        self._batch = self._batches[step]
        self._batch.add(self)
        self.transport.write(_STREAM)

    def advance(self) -> None:
        if self._paused or self.transport.is_closing():
            return
        self._left -= 1
        self.transport.write(self._event if self._left else self._event + _ENDING)
        if not self._left:
            self._batch.discard(self)


def _step(batches: dict[float, set[Connection]], step: float) -> None:
    if not batches[step]:
        del batches[step]
        return
    asyncio.get_running_loop().call_later(step, _step, batches, step)
    for connection in list(batches[step]):
        connection.advance()


async def _serve(port: int) -> None:
    batches: dict[float, set[Connection]] = {}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(batches), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
