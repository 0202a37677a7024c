"""Turns a request and its answer into the token ids that the target had."""

import asyncio
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import aiohttp

from spectre.engine_patches.protocol import FINGERPRINT_TEXT, fingerprint
from spectre.gateway.config.schema import EngineKind
from spectre.gateway.engines.base import DrafterError, DraftRejected, Engine
from spectre.gateway.engines.endpoint import Endpoint
from spectre.gateway.engines.http import ServerFault
from spectre.gateway.engines.probe import probe
from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.exchange import MAX_TOKENS, Skip
from spectre.gateway.shadow.helper import Helper
from spectre.gateway.shadow.question import Question
from spectre.gateway.shadow.spelling import Speller
from spectre.gateway.shadow.template import Template
from spectre.gateway.speculation.lookup import Lookup
from spectre.gateway.vocabulary.base import Vocabulary, VocabularyError
from spectre.gateway.vocabulary.load import load_files, load_vocabulary
from spectre.gateway.vocabulary.loader import VocabularyLoader

RECHECK_SECONDS = 30.0  # a target can restart with another model
RETRY_SECONDS = (0.25, 1.0)  # after the first and the second failure to tokenize
SLICE_SECONDS = 0.001  # of searching, between two turns of the event loop


@dataclass(frozen=True, repr=False)
class Sample:
    prompt: Sequence[int]
    output: Sequence[int]
    cache_salt: str | None
    copied: int  # of the output's tokens, those that the lookup would have had right
    failures: int = 0  # of tails, while they replayed it


@dataclass(frozen=True)
class Source:
    """Where one target's vocabulary and chat template come from."""

    model: str
    endpoints: tuple[Endpoint, ...]  # empty: from `tokenizer` alone
    engine: EngineKind = "auto"
    tokenizer: str | None = None


class TargetTokens:
    def __init__(
        self,
        source: Source,
        session: aiohttp.ClientSession,
        helper: Helper,
        changed: Callable[[], None],
    ) -> None:
        self.source = source
        self.fingerprint: str | None = None
        self._session, self._helper, self._changed = session, helper, changed
        self._engine: tuple[Engine, Endpoint] | None = None
        self._writers: tuple[Template, Speller] | None = None
        self._checked, self._tries = 0.0, 0
        self.watch = VocabularyLoader(self._load, changed)

    @property
    def served(self) -> tuple[str | None, str]:
        """Changes when the target comes back with another model."""
        return self.fingerprint, self._engine[0].facts.model if self._engine else ""

    def configure(self, source: Source) -> None:
        """For a change of replicas."""
        self.source = source
        if self._engine and self._engine[1] not in source.endpoints:
            self._reload()

    async def sample(self, question: Question, answer: Answer) -> tuple[Sample, int]:
        """Also gives the length of all that was kept of the answer. Raises Skip."""
        prompt, output = await self._persist(question, answer)
        if len(output) < 2 or not prompt:
            raise Skip("too_short")
        replayed = array("I", output[:MAX_TOKENS])
        copied = await _copied(prompt, replayed)
        return Sample(prompt, replayed, question.cache_salt, copied), len(output)

    async def _persist(self, question: Question, answer: Answer) -> tuple[Sequence[int], list[int]]:
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return await self._tokenize(question, answer)
            except (DraftRejected, VocabularyError, UnicodeError, TypeError):
                # `tokenizers` raises TypeError at half of a surrogate pair.
                raise Skip("untokenized", "the target's tokenizer refuses it") from None
            except DrafterError as error:
                if (pause := next(pauses, None)) is None:
                    if not isinstance(error, ServerFault):  # which may be this request's fault
                        self._reload()
                        self._changed()
                    raise Skip("untokenized", f"the target does not tokenize: {error}") from None
            await asyncio.sleep(pause)

    async def _tokenize(
        self, question: Question, answer: Answer
    ) -> tuple[Sequence[int], list[int]]:
        await self._recheck()
        if self._writers is None:
            raise Skip("untokenized")
        template, speller = self._writers
        if question.chat:
            prompt = await template.ids(question.chat)
            return prompt, answer.ids or await speller.ids(answer, prompt)
        if isinstance(question.prompt, str):
            prompt = await template.plain_ids(question.prompt)
        else:
            prompt = question.prompt
        return prompt, answer.ids or await template.vocabulary.encode(_new_text(question, answer))

    async def _load(self) -> Vocabulary:
        source, served = self.source, None
        if not source.endpoints:
            vocabulary = await load_files(source.tokenizer or "")
        else:
            endpoint = source.endpoints[self._tries % len(source.endpoints)]
            self._tries += 1
            engine = await probe(self._session, endpoint, source.engine, source.model)
            vocabulary = await load_vocabulary(source.tokenizer, engine)
            served = engine, endpoint
        known = served[0].facts.fingerprint if served else None
        self.fingerprint = known or fingerprint(await vocabulary.tokenize(FINGERPRINT_TEXT))
        self._engine, self._checked = served, time.monotonic()
        template = Template(vocabulary, self._session, served, self._helper)
        self._writers = template, Speller(template, served[0].facts.settings if served else {})
        return vocabulary

    def _reload(self) -> None:
        self.watch.task.cancel()
        self._engine = self._writers = None
        self.watch = VocabularyLoader(self._load, self._changed)

    async def _recheck(self) -> None:
        if self._engine and time.monotonic() > self._checked + RECHECK_SECONDS:
            if not await self._engine[0].unchanged():
                self._reload()
                self._changed()
                raise Skip("untokenized", "the target has another vocabulary now")
            self._checked = time.monotonic()


def _new_text(question: Question, answer: Answer) -> str:
    if not question.echo:
        return answer.text
    if not isinstance(question.prompt, str) or not answer.text.startswith(question.prompt):
        raise Skip("too_large" if answer.full else "unreadable", "its echo cannot be taken off")
    return answer.text.removeprefix(question.prompt)


async def _copied(prompt: Sequence[int], output: Sequence[int]) -> int:
    """Each token may cost a search of the whole prompt."""
    lookup, copied, pause_at = Lookup(prompt, output[:1]), 0, 0.0
    for token in output[1:]:
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + SLICE_SECONDS
        copied += sum(run.agreed for run in lookup.commit([token]))
    return copied
