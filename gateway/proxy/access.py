"""Who may send what, and whose key the engine sees."""

import math
from typing import Any

from aiohttp import web

from spectre.gateway.config.schema import Config
from spectre.gateway.proxy.admin_routes import is_admin
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.routes import Kind, Route
from spectre.gateway.proxy.routing_fields import RoutingFields

KEY_HEADERS = (b"authorization", b"x-api-key")
_PRIORITY_HEADERS = (b"x-override-priority", b"x-vllm-priority")  # SGLang's and vLLM's
_LENT_THE_KEY = (Kind.GENERATION, Kind.PLAIN, Kind.FOLLOW_UP, Kind.CATALOG)

Headers = list[tuple[bytes, bytes]]


class Access:
    def __init__(self, config: Config) -> None:
        # A set compares contents only once Python's secretly keyed hash has matched, so the time
        # of a lookup tells nothing about the keys.
        self._keys = {key.encode() for key in config.client_keys}
        self._usual = {f"Bearer {key}" for key in config.client_keys}
        self._open_routes = config.open_routes
        # Beneath an admin route lie an engine's next admin routes.
        self._lent_beneath = tuple(
            f"{path}/" for path in config.open_routes if not is_admin(path.lower(), True, "")
        )

    def authenticate(self, request: web.BaseRequest) -> None:
        if not self._keys or request.headers.get("Authorization") in self._usual:
            return
        if not any(map(self._is_client_key, _offered(request))):
            message = "send a key of this gateway as `Authorization: Bearer KEY` or `x-api-key`"
            raise GatewayError(401, "invalid_api_key", message)

    def admit(self, request: web.BaseRequest, route: Route) -> None:
        if not _is_preflight(request):
            self.authenticate(request)
        if route.kind is Kind.ADMIN and route.subject not in self._open_routes:
            message = "this is an admin route of the engine; `open_routes` in the config opens it"
            raise GatewayError(403, "route_closed", message)

    def credentials(self, request: web.BaseRequest, route: Route, key: str | None) -> Headers:
        """The engine's key is lent only to a client whom the gateway has checked itself."""
        if not self._keys:
            return _offered(request)
        # An engine may echo a TRACE, key and all.
        unchecked = request.method == "TRACE" or _is_preflight(request)
        if key and not unchecked and self._lends_on(route):
            return [(b"Authorization", b"Bearer " + key.encode())]
        return [header for header in _offered(request) if not self._is_client_key(header)]

    def _lends_on(self, route: Route) -> bool:
        if route.kind is Kind.UNKNOWN:
            return route.subject in self._open_routes or route.subject.startswith(
                self._lent_beneath
            )
        return route.kind in _LENT_THE_KEY

    def _is_client_key(self, header: tuple[bytes, bytes]) -> bool:
        name, value = header
        if name.lower() == b"authorization":
            scheme, _, value = value.partition(b" ")
            if scheme.lower() != b"bearer":
                return False
        return value.strip() in self._keys


def _offered(request: web.BaseRequest) -> Headers:
    return [header for header in request.raw_headers if header[0].lower() in KEY_HEADERS]


def _is_preflight(request: web.BaseRequest) -> bool:
    """A browser's CORS preflight, which never carries a key."""
    return (
        request.method == "OPTIONS"
        and "Access-Control-Request-Method" in request.headers
        and "Upgrade" not in request.headers
        and not request.body_exists
    )


def refuse_draft_priority(request: web.BaseRequest, routing: RoutingFields, limit: int) -> None:
    """For requests to a tail. They are refused, not rewritten: bodies pass byte for byte."""
    claims = [*routing.priorities]
    # No engine reads these today. They count only as numbers: browsers send `Priority: u=1`.
    others = request.query.getall("priority", []) if "?" in request.raw_path else []
    for name, value in request.raw_headers:
        if b"priority" in name.lower():
            known = name.lower() in _PRIORITY_HEADERS
            (claims if known else others).append(value.decode("latin-1"))  # as the engines do
    if not (claims or others):
        return
    ranks = [*map(_rank, claims), *(rank for rank in map(_rank, others) if not math.isnan(rank))]
    if not all(rank < limit for rank in ranks):
        message = f"priority must be a number inside ±{limit}; the rest is for drafts"
        raise GatewayError(400, "invalid_priority", message, "priority")


def _rank(claim: Any) -> float:
    """Without its sign, as some tails rank the lowest first. NaN for what is no number."""
    try:
        return abs(float(claim))
    except (ValueError, TypeError, OverflowError):
        return math.nan
