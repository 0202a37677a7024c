"""A tokenizer and a chat template in this process. Neither is built until it is first used."""

import asyncio
import contextlib
import json
import re
import threading
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from spectre.gateway.failures.causes import describe
from spectre.gateway.failures.child import ChildProcess
from spectre.gateway.vocabulary import files
from spectre.gateway.vocabulary.base import Message, VocabularyError
from spectre.gateway.vocabulary.encoders import Encoder, open_encoder

if TYPE_CHECKING:
    from jinja2 import Template

READ_SECONDS = 300  # a download is part of it
INLINE = 512  # characters that take less time to tokenize than to hand to a thread
_GENERATION = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")


class Local:
    def __init__(self, found: files.Found) -> None:
        self.found = found
        self.ids: dict[bytes, int] = {}  # as Vocabulary.ids
        self._encoder: Encoder | None = None
        self._opening = threading.Lock()

    async def tokenize(self, text: str) -> list[int]:
        if self._encoder and len(text) <= INLINE:
            return self._encoder.encode(text)
        return await asyncio.to_thread(lambda: self._open().encode(text))

    async def render(self, messages: Sequence[Message], thinking: bool | None = None) -> str | None:
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        return await self.render_with(messages, **switches)

    async def render_with(self, messages: Sequence[Message], /, **variables: Any) -> str | None:
        """With more of the template's variables, such as `tools`. None if it refuses."""
        if not self.found.template:
            return None
        return await asyncio.to_thread(self._render, messages, variables)

    def _open(self) -> Encoder:
        with self._opening:
            try:
                self._encoder = self._encoder or open_encoder(*self.found.encoder)
            except Exception as error:  # `tokenizers` raises nothing narrower
                source = self.found.encoder[0]
                raise VocabularyError(f"tokenizer {source} can no longer be read") from error
            return self._encoder

    def _render(self, messages: Sequence[Message], variables: dict[str, Any]) -> str | None:
        try:
            variables = {**self.found.names, "add_generation_prompt": True, **variables}
            return self._template.render(variables, messages=list(map(_with_objects, messages)))
        except Exception:  # a template is a program, and refuses messages by raising
            return None

    @cached_property
    def _template(self) -> "Template":
        """In the environment that `transformers` gives it."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(reason: str) -> NoReturn:
            raise ValueError(reason)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False, **how}
        )
        helpers = {"raise_exception": refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
        # This block only marks text for training.
        source = _GENERATION.sub(r"\1\2with", self.found.template or "")
        return sandbox.from_string(source, helpers)


def _with_objects(message: Message) -> Message:
    """The API has a tool call's arguments as JSON text, and templates expect an object."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call["function"]
        if isinstance(arguments := function.get("arguments"), str):
            function = {**function, "arguments": json.loads(arguments or "{}")}
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls} if calls else message


async def read_files(wanted: files.Wanted) -> Local:
    try:
        async with contextlib.aclosing(ChildProcess(READ_SECONDS, niceness=0)) as child:
            reply = await child.run(partial(files.read_or_explain, wanted))
    except TimeoutError:
        reply = f"it was not read within {READ_SECONDS} s"
    except OSError as error:
        reply = f"the process that reads it cannot be started: {describe(error)}"
    except EOFError:
        reply = "the process that reads it ended without an answer"
    if isinstance(reply, str):
        raise VocabularyError(f"tokenizer {wanted.source}: {reply}")
    return Local(reply)
