"""/v1/models and /api/tags: every model, under the names that clients may send."""

import asyncio
import json
from typing import Any, NamedTuple

from aiohttp import web

from spectre.gateway.proxy.errors import unknown_model
from spectre.gateway.proxy.fleet import Service
from spectre.gateway.proxy.routes import Route
from spectre.gateway.proxy.subrequest import Reply, Subrequest

Card = dict[str, Any]


class Listing(NamedTuple):
    """How one API lists models."""

    path: str
    frame: dict[str, str]  # the answer's other fields
    key: str  # of the list
    name_fields: tuple[str, ...]
    blank: Card  # for a model whose engine gives no card


_OPENAI = Listing(
    "/v1/models",
    {"object": "list"},
    "data",
    ("id",),
    {"object": "model", "created": 0, "owned_by": "spectre"},
)
_OLLAMA = Listing(
    "/api/tags",
    {},
    "models",
    ("name", "model"),
    # `ollama list` prints the first 12 characters of a digest, and fails on a shorter one.
    {"modified_at": "1970-01-01T00:00:00Z", "size": 0, "digest": "0" * 64, "details": {}},
)


async def answer(services: list[Service], subrequest: Subrequest, route: Route) -> web.Response:
    """The engines are asked each time, so that they decide what this client may see."""
    listing = _OLLAMA if route.label == _OLLAMA.path else _OPENAI
    replies = await asyncio.gather(*(_ask(service, subrequest, listing) for service in services))
    refusals = [reply for reply in replies if reply.status in (401, 403)]
    if refusals and not any(reply.status == 200 for reply in replies):
        status, body, cors = refusals[0]
        return web.Response(status=status, body=body, content_type="application/json", headers=cors)
    cards: dict[str, Card] = {}
    served: dict[str, Card] = {}
    for service, reply in zip(services, replies, strict=True):
        if reply not in refusals:
            own = _cards(reply, listing)
            base = next(iter(own.values()), listing.blank)
            if not service.config.named:  # first, for clients that take the first they see
                cards |= {name: card for name, card in own.items() if name not in cards}
            for name in (service.name, *service.config.aliases):
                card = own.get(name) or own.get(f"{name}:latest", base)  # Ollama's default tag
                cards[name] = card | dict.fromkeys(listing.name_fields, name)
            served = own | served
    cards |= {name: card for name, card in served.items() if card.get("parent")}  # LoRA adapters
    cors = next((reply.headers for reply in replies if reply.status == 200), ())
    if not route.subject:
        return web.json_response({**listing.frame, listing.key: [*cards.values()]}, headers=cors)
    if found := cards.get(route.subject) or served.get(route.subject):
        return web.json_response(found, headers=cors)
    raise unknown_model(route.subject)


async def _ask(service: Service, subrequest: Subrequest, listing: Listing) -> Reply:
    healthy = (replica for replica in service.replicas if replica.healthy)
    replica = min(healthy, key=lambda replica: replica.in_flight, default=None)
    if replica is None:
        return Reply(0)
    reply = await subrequest.get(replica, listing.path)
    if reply.status == 404 and listing is _OLLAMA:
        # An engine without Ollama's API gives no card, but still says whether the client may ask.
        reply = await subrequest.get(replica, _OPENAI.path)
        return reply._replace(body=b"") if reply.status == 200 else reply
    return reply


def _cards(reply: Reply, listing: Listing) -> dict[str, Card]:
    field = listing.name_fields[0]
    try:
        cards = json.loads(reply.body)[listing.key]
        return {card[field]: card for card in cards if isinstance(card[field], str)}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
