"""Shortens a prompt by dropping its middle: instructions open it, and the question ends it."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

HEAD_SHARE = 0.25


def head_and_tail(tokens: Sequence[T], budget: int) -> list[T]:
    """At most `budget` tokens: a quarter from the start, the rest from the end."""
    if budget < 0:
        raise ValueError(f"the budget cannot be negative: {budget}")
    if len(tokens) <= budget:
        return list(tokens)
    head = int(budget * HEAD_SHARE)
    return [*tokens[:head], *tokens[len(tokens) - (budget - head) :]]
