"""Puts back what an engine's parsers took out of an answer: the markup of reasoning and calls."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spectre.gateway.shadow.answer import Answer, ToolCall
from spectre.gateway.shadow.template import Template
from spectre.gateway.shadow.tool_markup import ToolMarkup, parse_arguments
from spectre.gateway.vocabulary.reasoning import KNOWN, THINK, Marks

_BY_TAG = {marks.tag.decode(): marks for marks in KNOWN}
_HARMONY = _BY_TAG["<|channel|>"]
# By SGLang's --reasoning-parser, for a model whose template and vocabulary do not tell.
_BY_PARSER = {
    "gpt-oss": _HARMONY,
    "gemma4": _BY_TAG["<|channel>"],
    "mistral": _BY_TAG["[THINK]"],
    "minimax-m3": _BY_TAG["<mm:think>"],
    "kimi": Marks("\u25c1think\u25b7".encode(), "\u25c1/think\u25b7".encode()),
    "apertus2509": Marks(b"<|inner_prefix|>", b"<|inner_suffix|>"),
}
_PROMPT_END = 16  # tokens, in which a template may have opened the reasoning


class AnswerEncoder:
    def __init__(self, template: Template, settings: Mapping[str, Any]) -> None:
        """`settings` are the engine's, where it gives them."""
        self._vocabulary = template.vocabulary
        self._parser = str(settings.get("reasoning_parser"))
        self._tools = ToolMarkup(template, settings.get("tool_call_parser"))
        self._marks: Marks | None = None

    async def ids(self, answer: Answer, prompt: Sequence[int]) -> list[int]:
        """A chat answer's token ids. Where there is doubt, the engine's token count decides."""
        best: list[int] = []
        counted = answer.tokens if not answer.full else None
        for text in dict.fromkeys(await self._possible_texts(answer, prompt)):
            ids = await self._vocabulary.encode(text)
            if not counted or len(ids) in (counted, counted - 1):  # the stop token has no text
                return ids
            if not best or abs(len(ids) - counted) < abs(len(best) - counted):
                best = ids
        return best

    async def _possible_texts(self, answer: Answer, prompt: Sequence[int]) -> list[str]:
        """What the model may have written, the likeliest first."""
        marks = await self._find_marks()
        calls = list(answer.calls.values())
        if marks is _HARMONY:
            return list(_with_arguments(_harmony(answer), calls))[::-1]  # it writes compact JSON
        reply = answer.text
        if calls:
            written = await self._tools.write(calls)
            reply += written if reply and not reply[-1].isspace() else written.lstrip()
        bodies = list(_with_arguments(reply, calls))
        if not answer.reasoning:
            return bodies
        end = b"".join(await self._vocabulary.look_up(prompt[-_PROMPT_END:]))
        is_open = end.rstrip().endswith(marks.open.rstrip())
        return [
            _with_reasoning(marks, opens, answer.reasoning, body)
            for opens in ((False,) if is_open else (True, False))
            for body in bodies
        ]

    async def _find_marks(self) -> Marks:
        if self._marks is None:
            template = self._vocabulary.template
            self._marks = _BY_PARSER.get(self._parser) or (template and template.marks) or None
        if self._marks is None:
            own = [m for tag, m in _BY_TAG.items() if len(await self._vocabulary.encode(tag)) == 1]
            self._marks = own[0] if own else THINK
        return self._marks


def _with_reasoning(marks: Marks, opens: bool, reasoning: str, reply: str) -> str:
    """Some parsers strip the newlines that models write around <think>, and some keep them."""
    stripped = reasoning == reasoning.strip() and reply == reply.lstrip()
    if marks is THINK and reply and stripped:
        reasoning, reply = "\n" * opens + reasoning + "\n", "\n\n" + reply
    elif marks is THINK and reasoning.endswith("\n") and reply[:1].strip():
        reply = "\n\n" + reply
    rest = marks.close.decode() + reply if reply else ""
    return marks.open.decode() * opens + reasoning + rest


def _harmony(answer: Answer) -> str:
    """gpt-oss's template writes an earlier call otherwise than the model writes one."""
    if answer.text.startswith("<|channel|>"):  # no parser has taken it apart
        return answer.text
    channel = "commentary" if answer.calls else "final"
    parts = [("analysis", answer.reasoning), (channel, answer.text)]
    for call in answer.calls.values():
        header = f"commentary to=functions.{call.name} <|constrain|>json"
        parts.append((header, call.arguments or "{}"))
    messages = (f"<|channel|>{header}<|message|>{text}" for header, text in parts if text)
    return "<|end|><|start|>assistant".join(messages)


def _with_arguments(text: str, calls: Sequence[ToolCall]) -> Iterator[str]:
    """With the arguments as the API gave them, then without spaces: parsers write them anew."""
    given = compact = text
    for call in calls:
        if parsed := parse_arguments(call):
            tight = json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
            given = given.replace(json.dumps(parsed, ensure_ascii=False), call.arguments)
            compact = compact.replace(json.dumps(parsed, ensure_ascii=False), tight)
    yield given
    yield compact
