"""An admin request that acts on a whole pool: sent to every replica, and answered once."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import aiohttp
from aiohttp import web

from spectre.gateway.failures.causes import describe
from spectre.gateway.failures.shortage import shortage
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.replica import Replica
from spectre.gateway.proxy.subrequest import TIMEOUT_SECONDS, cors_headers

_MAX_KEPT = 1 << 20  # of one replica's answer
_MAX_QUOTED = 200
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS)  # loading weights takes minutes


class PoolRequest(NamedTuple):
    """The client's request, as each replica is sent it."""

    method: str
    target: str
    header_lines: bytes
    body: Sequence[bytes]


class _Result(NamedTuple):
    problem: str | None
    answer: web.Response | None = None


async def answer(
    session: aiohttp.ClientSession, replicas: Sequence[Replica], sent: PoolRequest
) -> web.Response:
    """An engine's own answer if all succeed or all refuse alike, else an error that names each."""
    results = await asyncio.gather(*(_send(session, replica, sent) for replica in replicas))
    problems = [
        f"{replica.endpoint.url}: {result.problem}"
        for replica, result in zip(replicas, results, strict=True)
        if result.problem
    ]
    answers = [result.answer for result in results if result.answer is not None]
    alike = len(problems) == len(answers) == len(replicas) and len({a.status for a in answers}) == 1
    if alike or not problems:
        return answers[0]
    message = f"it failed on {len(problems)} of {len(replicas)} replicas: {'; '.join(problems)}"
    raise GatewayError(502, "replicas_failed", message)


async def _send(session: aiohttp.ClientSession, replica: Replica, sent: PoolRequest) -> _Result:
    endpoint = replica.endpoint
    pairs = (
        line.decode(errors="replace").partition(": ") for line in sent.header_lines.splitlines()
    )
    # The answer is read here, so its encoding is for aiohttp to choose.
    headers = [(name, value) for name, _, value in pairs if name.lower() != "accept-encoding"]
    headers += [("Host", replica.host), ("Content-Length", str(sum(map(len, sent.body))))]
    options = endpoint.options()
    options["headers"] = headers  # in place of those with the engine's key
    try:
        async with session.request(
            sent.method,
            endpoint.url + sent.target,
            data=_pieces(sent.body) if any(sent.body) else None,
            timeout=_TIMEOUT,
            skip_auto_headers=("Content-Type", "User-Agent", "Accept"),
            **options,
        ) as response:
            body = await _read(response)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        # Even for a shortage of our own: a 503 would hide that other replicas have acted.
        lack = shortage(error)
        return _Result(f"the gateway is overloaded ({lack})" if lack else describe(error))
    if body is None:
        return _Result(f"its answer is over {_MAX_KEPT} bytes")
    relayed = web.Response(status=response.status, body=body, headers=cors_headers(response))
    if content_type := response.headers.get("Content-Type"):
        relayed.headers["Content-Type"] = content_type
    return _Result(_problem(response.status, body), relayed)


async def _pieces(body: Sequence[bytes]) -> AsyncIterator[bytes]:
    for piece in body:
        yield piece


async def _read(response: aiohttp.ClientResponse) -> bytes | None:
    """To its end, since Ollama stops a download if we leave. Old progress lines are dropped, and
    a line that is too long gives None."""
    kept = bytearray()
    async for piece in response.content.iter_any():
        kept += piece
        if len(kept) > _MAX_KEPT:
            del kept[: kept.rfind(b"\n", 0, -1) + 1]
        if len(kept) > _MAX_KEPT:
            return None
    return bytes(kept)


def _problem(status: int, body: bytes) -> str | None:
    """vLLM and Ollama also report failures with a 200, Ollama on a stream's last line."""
    said = body.strip()
    if 200 <= status < 300:
        said = said.rpartition(b"\n")[2]
        try:
            fields = json.loads(said)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or (
            fields.get("success", True) and not fields.get("error")
        ):
            return None
    return f"it answers {status} {said[:_MAX_QUOTED].decode(errors='replace')}".rstrip()
