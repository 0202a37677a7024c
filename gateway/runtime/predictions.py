"""Tokenizes clients' `prediction` fields, once for all samples of a request."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.failures.tasks import spawn
from spectre.gateway.speculation.lookup import SharedTokens
from spectre.gateway.speculation.messages import Predicted
from spectre.gateway.vocabulary.base import Vocabulary, VocabularyError


@dataclass(slots=True)
class _Prediction:
    task: asyncio.Task[None]
    sequences: set[int] = field(default_factory=set)
    tokens: SharedTokens | None = None


class Predictions:
    def __init__(self, ready: Callable[..., object]) -> None:
        """`ready` gets the events of a request's open sequences, once its text is tokenized."""
        self._ready = ready
        self._by_tag: dict[str, _Prediction] = {}
        self._tags: dict[int, str] = {}

    def open(self, sequence: int, tag: str, text: str, vocabulary: Vocabulary) -> list[Predicted]:
        """Returns this sequence's event, if the tokens are at hand."""
        if tag not in self._by_tag:
            self._by_tag[tag] = _Prediction(spawn(self._encode(tag, text, vocabulary), "predict"))
        prediction = self._by_tag[tag]
        prediction.sequences.add(sequence)
        self._tags[sequence] = tag
        return [Predicted(sequence, prediction.tokens)] if prediction.tokens else []

    def close(self, sequence: int) -> None:
        if (tag := self._tags.pop(sequence, None)) is not None:
            self._by_tag[tag].sequences.remove(sequence)
            if not self._by_tag[tag].sequences:
                self._by_tag.pop(tag).task.cancel()

    async def _encode(self, tag: str, text: str, vocabulary: Vocabulary) -> None:
        with contextlib.suppress(DrafterError, VocabularyError):
            tokens = SharedTokens.of(await vocabulary.encode(text))
            prediction = self._by_tag[tag]
            prediction.tokens = tokens
            self._ready(*(Predicted(sequence, tokens) for sequence in prediction.sequences))
