"""/v1/models: every model, under the names that clients may send."""

import asyncio
import json
from typing import Any

from aiohttp import web

from spectre.gateway.proxy.errors import unknown_model
from spectre.gateway.proxy.fleet import Service
from spectre.gateway.proxy.inquiry import Inquiry, Reply

Card = dict[str, Any]


async def answer(services: list[Service], inquiry: Inquiry, wanted: str) -> web.Response:
    """The engines are asked each time, so that they decide what this client may see."""
    replies = await asyncio.gather(*(_ask(service, inquiry) for service in services))
    refusals = [reply for reply in replies if reply.status in (401, 403)]
    if refusals and not any(reply.status == 200 for reply in replies):
        status, body, cors = refusals[0]
        return web.Response(status=status, body=body, content_type="application/json", headers=cors)
    cards: dict[str, Card] = {}
    served: dict[str, Card] = {}
    for service, reply in zip(services, replies, strict=True):
        if reply not in refusals:
            own = {card["id"]: card for card in _cards(reply)}
            plain = {"object": "model", "created": 0, "owned_by": "spectre"}
            base = next(iter(own.values()), plain)
            if not service.config.named:  # first, for clients that take the first they see
                cards |= {name: card for name, card in own.items() if name not in cards}
            for name in (service.name, *service.config.aliases):
                cards[name] = own.get(name, base) | {"id": name}
            served = own | served
    cards |= {name: card for name, card in served.items() if card.get("parent")}  # LoRA adapters
    cors = next((reply.headers for reply in replies if reply.status == 200), ())
    if not wanted:
        return web.json_response({"object": "list", "data": list(cards.values())}, headers=cors)
    if card := cards.get(wanted) or served.get(wanted):
        return web.json_response(card, headers=cors)
    raise unknown_model(wanted)


async def _ask(service: Service, inquiry: Inquiry) -> Reply:
    healthy = (replica for replica in service.replicas if replica.healthy)
    replica = min(healthy, key=lambda replica: replica.in_flight, default=None)
    return await inquiry.get(replica, "/v1/models") if replica else Reply(0)


def _cards(reply: Reply) -> list[Card]:
    try:
        return [card for card in json.loads(reply.body)["data"] if isinstance(card["id"], str)]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
