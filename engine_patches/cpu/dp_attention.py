"""DP attention on a CPU."""

from typing import Any


def set_defaults(args: Any) -> None:
    """While the server's arguments are resolved."""


def install() -> None:
    """In a scheduler, before the model is loaded."""
