"""Runs the work for a call's requests side by side."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.vocabulary.base import VocabularyError

T = TypeVar("T")


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest, and is raised as a drafter's."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    except VocabularyError as error:
        raise DrafterError(str(error)) from None
    finally:
        for task in tasks:
            task.cancel()
