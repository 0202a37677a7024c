"""What the proxy knows of a request that its target will not tell the link."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Note:
    prediction: str = field(default="", repr=False)  # what the client expects the answer to be
    tenant: bytes = b""  # whose earlier answers it may use; empty: nobody's
