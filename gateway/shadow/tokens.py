"""Turns a request and its answer into the token ids that the target had."""

import asyncio
import contextlib
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from spectre.engine_patches.protocol import FINGERPRINT_TEXT, fingerprint
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import EngineKind
from spectre.gateway.engines import sglang_settings, vllm
from spectre.gateway.engines.base import DrafterError, DraftRejected, Engine
from spectre.gateway.engines.http import Api, ServerFault
from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.engines.probe import probe
from spectre.gateway.shadow import vllm_target
from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.answer_encoder import AnswerEncoder
from spectre.gateway.shadow.baseline import Baseline
from spectre.gateway.shadow.limits import MAX_TOKENS, Skip
from spectre.gateway.shadow.parser_process import ParserProcess
from spectre.gateway.shadow.prompt import Prompt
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
    adapter: str = ""
    baseline: Baseline | None = None  # where the target speculates, and the answer told
    failures: int = 0  # of tails, while they replayed it


@dataclass(frozen=True)
class TokenizerSource:
    """Where one target's vocabulary and chat template come from."""

    model: str
    endpoints: tuple[Endpoint, ...]  # empty: from `tokenizer` alone
    engine: EngineKind = "auto"
    tokenizer: str | None = None


class TargetTokens:
    def __init__(
        self,
        source: TokenizerSource,
        session: aiohttp.ClientSession,
        parser: ParserProcess,
        changed: Callable[[], None],
    ) -> None:
        self.source = source
        self.fingerprint: str | None = None
        self.settings: sglang_settings.Settings = {}  # the target's latest, if it is SGLang
        self.local_speculation: LocalSpeculation | None = None
        self._adapters: set[str] | None = None  # if it is vLLM
        self._session = session
        self._parser = parser
        self._changed = changed
        self._engine: tuple[Engine, Api] | None = None
        self._encoders: tuple[Template, AnswerEncoder] | None = None
        self._checked = 0.0
        self._tries = 0
        self.loader = VocabularyLoader(self._load, changed)

    @property
    def served(self) -> tuple[object, ...]:
        """Changes when the target comes back with another model, or another drafter of its own."""
        model = self._engine[0].facts.model if self._engine else ""
        return self.fingerprint, model, self.local_speculation

    def configure(self, source: TokenizerSource) -> None:
        """Follow a change of replicas."""
        self.source = source
        if self._engine and self._engine[1].endpoint not in source.endpoints:
            self._reload()

    async def sample(self, prompt: Prompt, answer: Answer) -> tuple[Sample, int]:
        """The sample, and the tokens in all that was kept of the answer. Raises Skip."""
        prompt_ids, output = await self._retrying(prompt, answer)
        if len(output) < 2 or not prompt_ids:
            raise Skip("too_short")
        replayed = array("I", output[:MAX_TOKENS])
        copied = await _copied(prompt_ids, replayed)
        adapter = prompt.lora_path
        if self._adapters is not None:
            adapter = prompt.model if prompt.model in self._adapters else ""
        elif sglang_settings.serves_adapters(self.settings):
            adapter = prompt.adapter(str(self.settings.get("served_model_name")))
        return Sample(prompt_ids, replayed, prompt.cache_salt, copied, adapter), len(output)

    async def _retrying(self, prompt: Prompt, answer: Answer) -> tuple[Sequence[int], list[int]]:
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return await self._tokenize(prompt, answer)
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

    async def _tokenize(self, prompt: Prompt, answer: Answer) -> tuple[Sequence[int], list[int]]:
        await self._recheck()
        if self._encoders is None:
            raise Skip("untokenized")
        template, encoder = self._encoders
        if prompt.chat:
            ids = await template.ids(prompt.chat)
            return ids, answer.ids or await encoder.ids(answer, ids)
        if isinstance(prompt.content, str):
            ids = await template.plain_ids(prompt.content)
        else:
            ids = prompt.content
        return ids, answer.ids or await template.vocabulary.encode(_new_text(prompt, answer))

    async def _load(self) -> Vocabulary:
        source = self.source
        served = None
        if not source.endpoints:
            vocabulary = await load_files(source.tokenizer or "")
        else:
            endpoint = source.endpoints[self._tries % len(source.endpoints)]
            self._tries += 1
            engine = await probe(self._session, endpoint, source.engine, source.model)
            vocabulary = await load_vocabulary(source.tokenizer, engine)
            served = engine, Api(self._session, endpoint)
        known = served[0].facts.fingerprint if served else None
        self.fingerprint = known or fingerprint(await vocabulary.tokenize(FINGERPRINT_TEXT))
        self.settings = dict(served[0].facts.settings) if served else {}
        self._adapters = None
        if served and served[0].facts.kind == "vllm":
            await self._read_vllm(served[1])
        else:
            self.local_speculation = sglang_settings.local_speculation(self.settings)
        self._engine = served
        self._checked = time.monotonic()
        template = Template(vocabulary, served, self._parser)
        self._encoders = template, AnswerEncoder(template, self.settings)
        return vocabulary

    def _reload(self) -> None:
        self.loader.task.cancel()
        self._engine = self._encoders = None
        self.loader = VocabularyLoader(self._load, self._changed)

    async def _recheck(self) -> None:
        if self._engine and time.monotonic() > self._checked + RECHECK_SECONDS:
            if not await self._engine[0].unchanged():
                self._reload()
                self._changed()
                raise Skip("untokenized", "the target has another vocabulary now")
            self._checked = time.monotonic()
            await self._read_settings()
        elif (local := self.local_speculation) and not local.acceptance_length:
            await self._read_settings()  # a new server has none until it has run some steps

    async def _read_settings(self) -> None:
        if self._engine is None:
            return
        engine, api = self._engine
        with contextlib.suppress(DrafterError):
            if engine.facts.kind == "vllm":
                await self._read_vllm(api)
            elif engine.facts.kind == "sglang":
                self.settings = await api.fetch("/server_info", None, dict[str, Any])
                self.local_speculation = sglang_settings.local_speculation(self.settings)

    async def _read_vllm(self, api: Api) -> None:
        self.local_speculation = await vllm_target.local_speculation(api)
        self._adapters = await vllm.adapters(api)


def _new_text(prompt: Prompt, answer: Answer) -> str:
    if not prompt.echo:
        return answer.text
    if not isinstance(prompt.content, str) or not answer.text.startswith(prompt.content):
        raise Skip("too_large" if answer.full else "unreadable", "its echo cannot be taken off")
    return answer.text.removeprefix(prompt.content)


async def _copied(prompt: Sequence[int], output: Sequence[int]) -> int:
    """How many tokens prompt lookup would get right. Each may cost a search of the prompt."""
    lookup = Lookup(prompt, output[:1])
    copied = 0
    pause_at = 0.0
    for token in output[1:]:
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + SLICE_SECONDS
        copied += sum(run.agreed for run in lookup.commit([token]))
    return copied
