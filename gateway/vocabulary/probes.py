"""Learns a chat template from what it makes of a few conversations."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

from spectre.gateway.engines.http import ServerFault
from spectre.gateway.vocabulary.base import Message, Render
from spectre.gateway.vocabulary.reasoning import TAG, Marks, marks_in
from spectre.gateway.vocabulary.template import ANY, Frames, Role, Template

_ROLES = ("system", "user", "assistant", "user")
PROBE = tuple({"role": role, "content": f"Probe{n}probe"} for n, role in enumerate(_ROLES))
_CONTENT = re.compile(rb"Probe(\d)probe")
_TOOL, _CALL_ID = "probetool", "probecall"  # Mistral's templates take only ids of nine letters
_CALL = {"name": _TOOL, "arguments": '{"value": "Probe2probe"}'}
_TOOL_PROBE: tuple[Message, ...] = (
    PROBE[1],
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": _CALL_ID, "name": _TOOL, "content": "Probe3probe"},
)


async def learn_template(render: Render) -> Template | None:
    """None for a model that has none. Raises DrafterError where asking again may help."""
    if not (on := await _between(render, PROBE[1:], True)):
        return None
    off = await _between(render, PROBE[1:], False) or on
    systems = [await _between(render, PROBE, thinking) for thinking in (False, True)]
    tools = await _between(render, _TOOL_PROBE, False)
    # Some write a result, but leave the call to the assistant's own text.
    tools = tools or await _between(render, (*PROBE[1:3], _TOOL_PROBE[2]), False)
    marks = marks_in(on[3] + off[3] + off[1])
    plain, thinking = _frames(off, systems[0], marks), _frames(on, systems[1], marks)
    after = plain.after_assistant.strip()
    turn_end = tag[0] if (tag := TAG.match(after)) else after.partition(b"\n")[0]
    headers = _Headers(turn_end)
    headers.add_for_user(plain)
    headers.add(plain.after_system, "user")
    for ask in (thinking.before_answer, plain.before_answer, _cut(plain.after_user, marks)[0]):
        headers.add(ask, "assistant")
    if tools:
        headers.add_for_tools(tools, marks)
    if "assistant" not in headers.roles.values():
        return None
    footers = tuple(sorted(filter(None, headers.footers), key=len, reverse=True))
    tags = frozenset(TAG.findall(b"".join([*on, *off, *tools])))
    template = Template(plain, thinking, headers.roles, footers, turn_end, tags)
    return _with_reasoning(template, marks, on, off) if marks else template


async def _between(render: Render, messages: Sequence[Message], thinking: bool) -> list[bytes]:
    """The text before each message and after the last. None unless they come in order."""
    text = ""
    for _ in range(2):  # one refusal may be a passing fault
        with contextlib.suppress(ServerFault):  # llama.cpp's, when a template refuses the messages
            text = text or await render(messages, thinking) or ""
    parts = _CONTENT.split(text.encode(errors="replace"))
    numbers = [b"%d" % number for number in range(len(PROBE) - len(messages), len(PROBE))]
    return parts[::2] if parts[1::2] == numbers else []


def _cut(text: bytes, marks: Marks | None) -> tuple[bytes, bytes]:
    return marks.cut(text) if marks else (text, b"")


def _frames(plain: list[bytes], with_system: list[bytes], marks: Marks | None) -> Frames:
    """Where there is no system role, that text opens the first question."""
    before_user, after_user, after_assistant, ask = plain
    before_system, after_system = with_system[:2] or (before_user, b"\n\n")
    ask = _cut(ask, marks)[0]
    return Frames(before_system, before_user, after_system, after_user, after_assistant, ask)


def _with_reasoning(
    template: Template, marks: Marks, on: list[bytes], off: list[bytes]
) -> Template:
    """A template that cannot be switched shows only one start of an answer. The other follows."""
    earlier = off[1].removeprefix(template.plain.before_answer)
    starts = [marks.cut(text)[1] for text in (earlier, on[3], off[3])]
    by_mode = {marks.read(start)[0]: start for start in starts}
    newline = b"\n" * any(marks.open + b"\n" in start for start in starts)
    opened = by_mode.get("thinking", marks.open + newline)
    closed = by_mode.get("answering", opened + newline + marks.close + 2 * newline)
    closing = newline + marks.close + closed[len(closed.rstrip()) :]
    return replace(template, marks=marks, opened=opened, closing=closing, closed=closed)


class _Headers:
    """Splits the text between two messages into the first's footer and the second's header."""

    def __init__(self, turn_end: bytes) -> None:
        self.roles: dict[bytes, Role] = {}
        self.footers: set[bytes] = set()
        self._turn_end = turn_end

    def add(self, between: bytes, role: Role) -> None:
        between = between.strip()
        if known := self._known(between, role):
            self.footers.add(between.partition(known)[0].strip())
        elif between:
            if header := between.removeprefix(self._turn_end).strip():
                self.footers.add(between.removesuffix(header).strip())
            self.roles[header or between] = role

    def add_for_user(self, frames: Frames) -> None:
        """Its header is what also comes before the first question."""
        rest = frames.after_assistant.strip().removeprefix(self._turn_end)
        for header in (rest[tag.start() :] for tag in TAG.finditer(rest)):
            if frames.before_user.strip().endswith(header) and header not in frames.after_user:
                self.roles[header] = "user"
                break
        self.add(frames.after_assistant, "user")

    def add_for_tools(self, probe: list[bytes], marks: Marks | None) -> None:
        """Most templates give a result a header of its own, and some give the next answer none."""
        opening, call, before, after = probe
        before = re.sub(f"{_TOOL}|{_CALL_ID}".encode(), ANY, before)
        tags = list(TAG.finditer(before))
        # What closes the call stays in the assistant's message.
        new = [tag.start() for tag in tags if tag[0] not in call and not tag[0].startswith(b"</")]
        start = before.find(self._turn_end) if self._turn_end in before else min(new, default=None)
        if start is not None and not self._known(before, "user"):
            self.add(before[start : tags[-1].end() if new else None], "user")
            if new and tags[-1][0] not in opening + call:  # a second result may have only this
                self.roles.setdefault(tags[-1][0], "user")
        last = TAG.findall(_cut(after, marks)[0])[-1:]
        if last and not self._known(after, "assistant"):
            self.roles.setdefault(last[0], "assistant")

    def _known(self, text: bytes, role: Role) -> bytes | None:
        return next((h for h, its in self.roles.items() if its == role and h in text), None)
