"""How to reach one engine."""

from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any


@dataclass(frozen=True)
class Endpoint:
    url: str  # scheme, address and any path prefix, with no slash at the end
    key: str | None = field(default=None, repr=False)
    ssl: SSLContext | bool = True
    server_hostname: str | None = None  # for TLS, where `url` holds an address of that name

    def options(self, headers: dict[str, str] | None = None) -> dict[str, Any]:
        """Keyword arguments for a request that the gateway makes on its own behalf."""
        credentials = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return {
            "headers": credentials | (headers or {}),
            "ssl": self.ssl,
            "server_hostname": self.server_hostname,
            "allow_redirects": False,
        }
