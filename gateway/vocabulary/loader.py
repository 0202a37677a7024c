"""Loads a vocabulary in the background, and goes on trying if that fails."""

import asyncio
from collections.abc import Awaitable, Callable

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.failures.tasks import keep_running, report
from spectre.gateway.vocabulary.base import Vocabulary, VocabularyError

FIRST_RETRY, LAST_RETRY = 1.0, 60.0  # seconds
LOADING = "it is being loaded"


class VocabularyLoader:
    def __init__(
        self, load: Callable[[], Awaitable[Vocabulary]], changed: Callable[[], None]
    ) -> None:
        self.vocabulary: Vocabulary | None = None
        self.problem: str | None = LOADING
        self.task = keep_running(lambda: self._load(load, changed), "vocabulary")

    async def _load(
        self, load: Callable[[], Awaitable[Vocabulary]], changed: Callable[[], None]
    ) -> None:
        delay = FIRST_RETRY
        while True:
            try:
                self.vocabulary, self.problem = await load(), None
            except (VocabularyError, DrafterError) as error:
                self.problem = str(error)
            except Exception as error:
                report("vocabulary", error)
                self.problem = f"loading it broke: {type(error).__name__}"
            changed()
            if self.vocabulary:
                return
            await asyncio.sleep(delay)
            delay = min(2 * delay, LAST_RETRY)
