"""The text that a model wrote for its tool calls, of which the API gives only names and arguments.

A chat template writes an earlier call as the model was trained to, so the calls are put into a
short chat and cut out of its prompt.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from spectre.gateway.engines.http import ServerFault
from spectre.gateway.shadow.answer import ToolCall
from spectre.gateway.shadow.limits import Skip
from spectre.gateway.shadow.messages import Json, function, tool_call, tool_result
from spectre.gateway.shadow.template import Template
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.vocabulary.reasoning import TAG

_SAID, _NEXT = "Probe1probe", "Probe2probe"
_ASKED: Json = {"role": "user", "content": "Probe0probe"}
_TAG = re.compile(TAG.pattern.decode())
# These end a turn only after a call: in Llama 3, GLM and Gemma 4.
_CALL_ENDS = ("<|eom_id|>", "<|observation|>", "<|tool_response>")
_CLOSINGS = ("", '"}', "}", '"]}', '"}}', '"}]}')  # of arguments that were cut


def parse_arguments(call: ToolCall) -> dict[str, Any] | None:
    for closing in _CLOSINGS:
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads((call.arguments.rstrip("\\") or "{}") + closing)
            return parsed if isinstance(parsed, dict) else None
    return None


class ToolMarkup:
    def __init__(self, template: Template, parser: str | None) -> None:
        """`parser` is the engine's --tool-call-parser, where that is known."""
        self._template, self._parser = template, parser
        self._turn_ends: list[str] | None = None

    async def write(self, calls: Sequence[ToolCall]) -> str:
        """It starts with the whitespace that would part it from a text before it."""
        with contextlib.suppress(Skip, ServerFault):  # a template may fail on the calls
            if written := await self._by_template(calls):
                return written
        return _by_parser(self._parser, calls)

    async def _by_template(self, calls: Sequence[ToolCall]) -> str | None:
        """None if the template writes no calls."""
        parsed = [parse_arguments(call) for call in calls]
        if None in parsed:
            return None
        # Mistral's template takes only ids of nine characters.
        made = [
            tool_call(f"call{n:05}", call.name, json.dumps(arguments))
            for n, (call, arguments) in enumerate(zip(calls, parsed, strict=True))
        ]
        schema = {"type": "object", "properties": {}}
        tools = [function(name, "", schema) for name in dict.fromkeys(c.name for c in calls)]
        turn = {"role": "assistant", "content": _SAID, "tool_calls": made}
        messages = [_ASKED, turn, tool_result("call00000", _NEXT)]
        whole = await self._template.text({"messages": messages, "tools": tools})
        whole = whole.rpartition(_NEXT)[0]
        written = whole.partition(_SAID)[2]
        if calls[0].name not in written:  # it leaves out the text of a turn that has calls
            prompt = await self._template.text({"messages": [_ASKED], "tools": tools})
            written = whole[_shared_length(whole, prompt) :].rpartition("</think>")[2]
        written, text_follows, _ = written.partition(_SAID)
        last = written.find(calls[-1].name)
        for end in (*_CALL_ENDS, *await self._ends()):
            if 0 <= last < written.rfind(end):
                return written.rpartition(end)[0]
        return written if text_follows and last >= 0 else None

    async def _ends(self) -> list[str]:
        """The markers between an answer and the next question. The first ends the turn."""
        if self._turn_ends is None:
            answer = {"role": "assistant", "content": _SAID}
            chat = {"messages": [_ASKED, answer, {"role": "user", "content": _NEXT}]}
            between = (await self._template.text(chat)).partition(_SAID)[2].partition(_NEXT)[0]
            self._turn_ends = _TAG.findall(between) or between.split()
        return self._turn_ends


def _shared_length(one: str, other: str) -> int:
    """Of their common start, short of a marker that only begins alike."""
    length = common_length(one, other)
    return next((t.start() for t in _TAG.finditer(one) if t.start() < length < t.end()), length)


def _by_parser(parser: str | None, calls: Sequence[ToolCall]) -> str:
    """Hermes's form, unless the engine's parser reads another of the common ones."""

    def objects(key: str) -> list[str]:
        return [
            f'{{"name": {json.dumps(call.name)}, "{key}": {call.arguments or "{}"}}}'
            for call in calls
        ]

    if parser == "llama3":
        return "<|python_tag|>" + "; ".join(objects("parameters"))
    if parser == "mistral":
        return f"[TOOL_CALLS] [{', '.join(objects('arguments'))}]"
    return "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in objects("arguments"))
