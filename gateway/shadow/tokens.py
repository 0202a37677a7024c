"""Turns a request and its answer into the token ids that the target had."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from spectre.engine_patches.protocol import FINGERPRINT_TEXT, fingerprint

from ..config import EngineKind
from ..drafters.base import DrafterError, DraftRejected, Engine
from ..drafters.http import ServerFault, Tokens, fetch
from ..drafters.probe import probe
from ..endpoint import Endpoint
from ..vocabulary.base import Vocabulary, VocabularyError
from ..vocabulary.files import Wanted
from ..vocabulary.load import load_vocabulary
from ..vocabulary.local import read_files
from ..vocabulary_watch import VocabularyWatch
from .exchange import MAX_TOKENS, Answer, Question, Skip, text_of

RECHECK_SECONDS = 30.0  # a target can restart with another model
_THINK, _THOUGHT = "<think>", "</think>"


@dataclass(frozen=True, repr=False)
class Sample:
    prompt: Sequence[int]
    output: Sequence[int]
    cache_salt: str | None


@dataclass(frozen=True)
class Source:
    """Where one target's vocabulary and chat template come from."""

    model: str
    endpoints: tuple[Endpoint, ...]  # empty: from `tokenizer` alone
    engine: EngineKind = "auto"
    tokenizer: str | None = None


class TargetTokens:
    def __init__(
        self, source: Source, session: aiohttp.ClientSession, changed: Callable[[], None]
    ) -> None:
        self.source = source
        self.fingerprint: str | None = None
        self._session, self._changed = session, changed
        self._engine: tuple[Engine, Endpoint] | None = None
        self._checked, self._tries = 0.0, 0
        self.watch = VocabularyWatch(self._load, changed)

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
        """Also gives the answer's length before it was cut."""
        if (vocabulary := self.watch.vocabulary) is None:
            raise Skip("untokenized")
        try:
            await self._recheck()
            prompt = await self._prompt(question, vocabulary)
            output = answer.ids or await _output(question, answer, prompt, vocabulary)
        except (DraftRejected, ServerFault, VocabularyError, UnicodeError, TypeError):
            # `tokenizers` raises TypeError at half of a surrogate pair.
            raise Skip("untokenized", "the target's tokenizer or template refuses it") from None
        except DrafterError as error:
            self._reload()
            self._changed()
            raise Skip("untokenized", f"the target does not tokenize: {error}") from None
        if len(output) < 2 or not prompt:
            raise Skip("tools" if answer.calls_tools else "too_short")
        ids = array("i", prompt), array("i", output[:MAX_TOKENS])
        return Sample(*ids, question.cache_salt), len(output)

    async def _load(self) -> Vocabulary:
        source = self.source
        if not source.endpoints:
            vocabulary = await _from_files(source.tokenizer or "")
        else:
            endpoint = source.endpoints[self._tries % len(source.endpoints)]
            self._tries += 1
            engine = await probe(self._session, endpoint, source.engine, source.model)
            vocabulary = await load_vocabulary(source.tokenizer, engine)
            self._engine, self._checked = (engine, endpoint), time.monotonic()
        known = self._engine[0].facts.fingerprint if self._engine else None
        self.fingerprint = known or fingerprint(await vocabulary.tokenize(FINGERPRINT_TEXT))
        return vocabulary

    def _reload(self) -> None:
        self.watch.task.cancel()
        self._engine, self.watch = None, VocabularyWatch(self._load, self._changed)

    async def _recheck(self) -> None:
        if self._engine and time.monotonic() > self._checked + RECHECK_SECONDS:
            self._checked = time.monotonic()
            if not await self._engine[0].unchanged():
                raise DrafterError("it has another vocabulary now")

    async def _prompt(self, question: Question, vocabulary: Vocabulary) -> Sequence[int]:
        prompt, messages = question.prompt, question.messages
        if isinstance(prompt, list):
            return prompt
        if self._engine and self._engine[0].facts.kind == "sglang":
            # Its route runs the very code that made the request's prompt.
            body: dict[str, Any] = {"messages": messages} if messages else {"prompt": prompt}
            endpoint, body = self._engine[1], body | question.options
            return (await fetch(self._session, endpoint, "/tokenize", body, Tokens)).tokens
        if not messages:
            return [*vocabulary.start, *await vocabulary.tokenize(prompt)]
        if "tools" in question.options or any(m.get("tool_calls") for m in messages):
            raise Skip("tools")
        plain = [{"role": m["role"], "content": text_of(m.get("content"))} for m in messages]
        if not (text := await vocabulary.render(plain)):
            raise VocabularyError("no chat template takes these messages")
        return await vocabulary.tokenize(text)


async def _output(
    question: Question, answer: Answer, prompt: Sequence[int], vocabulary: Vocabulary
) -> list[int]:
    text = answer.text
    if question.echo:
        if not isinstance(question.prompt, str) or not text.startswith(question.prompt):
            raise Skip("unreadable", "the answer does not echo its prompt")
        text = text.removeprefix(question.prompt)
    if answer.reasoning:  # the engine has taken its markers off
        if len(await vocabulary.encode(_THOUGHT)) != 1:
            raise Skip("reasoning")
        opened = _THINK.encode() in b"".join(await vocabulary.look_up(prompt[-3:]))
        thoughts = ("" if opened else f"{_THINK}\n") + answer.reasoning.strip()
        text = f"{thoughts}\n{_THOUGHT}\n\n{text.lstrip()}" if text else thoughts
    return await vocabulary.encode(text)


async def _from_files(tokenizer: str) -> Vocabulary:
    local = await read_files(Wanted(tokenizer, None, download=True))
    found = local.found
    return Vocabulary(
        found.pieces,
        found.special,
        tokenize=local.tokenize,
        render=local.render,
        start=found.start,
        end=found.end,
        anchor=found.anchor,
    )
