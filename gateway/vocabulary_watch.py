"""Loads a vocabulary in the background, and goes on trying if that fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from .drafters.base import DrafterError
from .vocabulary.base import Vocabulary, VocabularyError

logger = logging.getLogger(__name__)

FIRST_RETRY, LAST_RETRY = 1.0, 60.0  # seconds
LOADING = "it is being loaded"


class VocabularyWatch:
    def __init__(
        self, load: Callable[[], Awaitable[Vocabulary]], changed: Callable[[], None]
    ) -> None:
        self.vocabulary: Vocabulary | None = None
        self.problem: str | None = LOADING
        self.task = asyncio.create_task(self._load(load, changed))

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
                logger.exception("loading a vocabulary broke")
                self.problem = f"loading it broke: {type(error).__name__}"
            changed()
            if self.vocabulary:
                return
            await asyncio.sleep(delay)
            delay = min(2 * delay, LAST_RETRY)
