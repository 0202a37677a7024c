"""Asks sglang-router which engines decode for it, and chooses those that may get a link."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import msgspec

from spectre.gateway.config import values
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.engines.http import Api

PATH = "/workers"
MAX_ENGINES = 256
_RANK = re.compile(r"@\d+$")  # with --dp-aware, an engine is listed once for each rank
_CREDENTIALS = re.compile(r"//[^/]*@")
_QUOTED = 100  # characters of a router's text that a message repeats


class Worker(msgspec.Struct, frozen=True):
    url: str
    worker_type: str | None = None  # regular, prefill or decode
    model_id: str | None = None


@dataclass(frozen=True)
class Listing:
    """A router's engines for one model. Each endpoint has the router's key and CA."""

    decoding: tuple[Endpoint, ...] = ()  # decode servers and regular workers
    prefilling: tuple[Endpoint, ...] = ()  # they get no link
    problem: str | None = None  # why some requests may reach an engine that is not among them


async def list_engines(session: aiohttp.ClientSession, router: Endpoint, model: str) -> Listing:
    """Raises a DrafterError: KeyRefused, or another NotOffered if it is no router."""
    workers = await Api(session, router).field(PATH, None, "workers", list[Worker])
    return choose(workers, router, model)


def choose(workers: Sequence[Worker], router: Endpoint, model: str) -> Listing:
    if len({worker.model_id for worker in workers if worker.worker_type != "prefill"}) > 1:
        workers = [worker for worker in workers if worker.model_id == model]
        if not workers:
            return Listing(problem=f"the router has several models, and none is named {model!r}")
    decoding: dict[str, Endpoint] = {}
    prefilling: dict[str, Endpoint] = {}
    problem = None
    for worker in sorted(workers, key=lambda worker: worker.url):  # the router's order changes
        prefills = worker.worker_type == "prefill"
        try:
            endpoint = _endpoint(worker.url, router)
        except ValueError as error:
            if not prefills:
                shown = _CREDENTIALS.sub("//", _RANK.sub("", worker.url))[:_QUOTED]
                problem = problem or f"the router's {shown!a} gets no link: {error}"
        else:
            (prefilling if prefills else decoding)[endpoint.url] = endpoint
    if len(decoding) > MAX_ENGINES:
        problem = f"only {MAX_ENGINES} of the router's {len(decoding)} engines get a link"
    elif not decoding:
        problem = problem or "the router lists no decode server or regular worker"
    return Listing(
        (*decoding.values(),)[:MAX_ENGINES], (*prefilling.values(),)[:MAX_ENGINES], problem
    )


def _endpoint(listed: str, router: Endpoint) -> Endpoint:
    """Raises a ValueError if keys and prompts may not go there."""
    try:
        url = values.url(_RANK.sub("", listed))
    except ValueError:
        raise ValueError("it is not an http or https URL") from None
    own = values.url(router.url)
    if own.scheme == "https" and url.scheme == "http":
        raise ValueError("the router is reached with TLS, and this engine has none")
    if _is_local(url.address.host) and not _is_local(own.address.host):
        raise ValueError("only the router's own host can reach that address")
    return Endpoint(str(url), router.key, router.ssl)


def _is_local(host: str) -> bool:
    """Whether it means something else on each machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified or address.is_link_local
