"""A target's chat template: the engine's own where it offers that, else the one in its files."""

import asyncio
import contextlib
from array import array
from typing import Any

import msgspec
from msgspec import Raw

from spectre.gateway.engines.base import Engine
from spectre.gateway.engines.http import REFUSALS, Api
from spectre.gateway.shadow import vllm_target
from spectre.gateway.shadow.limits import Skip
from spectre.gateway.shadow.messages import Json, text_of
from spectre.gateway.shadow.parser_process import ParserProcess
from spectre.gateway.shadow.prompt import parse_ids
from spectre.gateway.vocabulary.base import Vocabulary


class _Chat(msgspec.Struct):
    messages: list[Raw]
    tools: list[Raw] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Any = None


class Template:
    """Its methods raise Skip for a refusal, and DrafterError when the engine fails."""

    def __init__(
        self, vocabulary: Vocabulary, served: tuple[Engine, Api] | None, parser: ParserProcess
    ) -> None:
        self.vocabulary = vocabulary
        self._served = served
        self._parser = parser
        self._kind = served[0].facts.kind if served else None

    async def plain_ids(self, text: str) -> "array[int]":
        """The token ids of a prompt that is no chat."""
        if self._kind in ("sglang", "vllm"):
            with contextlib.suppress(*REFUSALS):
                return await self._tokenize({"prompt": text})
        return array("I", self.vocabulary.start) + array("I", await self.vocabulary.tokenize(text))

    async def ids(self, chat: bytes) -> "array[int]":
        if self._kind in ("sglang", "vllm"):  # the very code that made the request's prompt
            with contextlib.suppress(*REFUSALS):
                body = vllm_target.tokenize_body(chat) if self._kind == "vllm" else Raw(chat)
                return await self._tokenize(body)
        return array("I", await self.vocabulary.tokenize(await self._render(chat)))

    async def text(self, chat: Json) -> str:
        """The rendered text of a short chat."""
        if self._served and self._kind in ("sglang", "vllm"):
            with contextlib.suppress(*REFUSALS):
                return (await self._served[0].detokenize([list(await self._tokenize(chat))]))[0]
        return await self._render(msgspec.json.encode(chat))

    async def _tokenize(self, body: object) -> "array[int]":
        assert self._served
        reply = await self._served[1].read("/tokenize", body)
        return await self._parser.parse(parse_ids, bytes(reply))

    async def _render(self, chat: bytes) -> str:
        if self._served and self._kind == "llama.cpp":
            with contextlib.suppress(*REFUSALS):
                return await self._served[1].field("/apply-template", Raw(chat), "prompt", str)
        # SGLang's refusal stands: it would not have answered that chat from these files either.
        render = self.vocabulary.render_locally if self._kind != "sglang" else None
        if render:
            messages, variables = await _parse(chat)
            if text := await render(messages, **variables):
                return text
        raise Skip("untokenized", "no chat template of the target takes these messages")


async def _parse(chat: bytes) -> tuple[list[Json], Json]:
    """The messages and the other variables of a template in this process, a message at a time."""

    async def parse(items: list[Raw]) -> list[Json]:
        parsed = []
        for item in items:
            parsed.append(msgspec.json.decode(item))
            await asyncio.sleep(0)
        return parsed

    try:
        fields = msgspec.json.decode(chat, type=_Chat)
    except msgspec.ValidationError:
        raise Skip("unreadable", '"tools" or "chat_template_kwargs" has another shape') from None
    messages = await parse(fields.messages)
    for message in messages:
        message["content"] = text_of(message.get("content"))
    given = {"tools": await parse(fields.tools), "reasoning_effort": fields.reasoning_effort}
    given = {name: value for name, value in given.items() if value}
    return messages, fields.chat_template_kwargs | given
