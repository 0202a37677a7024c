"""Gets the messages back out of a prompt, by the markers that its chat template put there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .base import Message, Render, Vocabulary, shared

_ROLES = ("system", "user", "assistant", "user")
PROBE = tuple({"role": role, "content": f"Probe{n}probe"} for n, role in enumerate(_ROLES))
_CONTENT = re.compile(r"Probe\dprobe")
_LABELS = {"user": "Question: ", "assistant": "Answer:\n"}


@dataclass(frozen=True)
class Markers:
    """The text between the messages. Two templates with equal markers are taken to be one."""

    openings: tuple[str, ...]  # before a first message from the system, and from the user
    after_system: str
    after_user: str
    after_assistant: str
    before_answer: str  # as after_user, but it may also open the answer's reasoning

    def parse(self, prompt: str) -> tuple[list[Message], str] | None:
        """The messages, and as much of the answer as the prompt holds. None for other prompts."""
        roles = {self.after_system: "user", self.after_assistant: "user"}
        roles |= {self.after_user: "assistant", self.before_answer: "assistant"}
        markers = sorted((m for m in roles if m.strip()), key=len, reverse=True)
        if not markers:
            return None
        first, *rest = re.split(f"({'|'.join(map(re.escape, markers))})", prompt)
        if not rest or roles[rest[-2]] != "assistant":
            return None
        opened = max(shared(first, opening) for opening in self.openings)
        if not opened and all(self.openings):
            return None
        turns = [("system" if roles[rest[0]] == "user" else "user", first[opened:])]
        turns += zip(map(roles.__getitem__, rest[:-2:2]), rest[1:-2:2], strict=True)
        messages: list[Message] = []
        for role, content in turns:
            if messages and messages[-1]["role"] == role:  # many templates insist on taking turns
                messages[-1]["content"] += "\n\n" + content
            else:
                messages.append({"role": role, "content": content})
        return messages, rest[-1]


async def learn_markers(render: Render, vocabulary: Vocabulary | None = None) -> Markers | None:
    """With a vocabulary, they are as its tokens spell them, which may add spaces."""

    async def between(messages: tuple[Message, ...]) -> list[str]:
        text = await render(messages) or ""
        if text and vocabulary:
            pieces = await vocabulary.look_up(await vocabulary.tokenize(text))
            text = b"".join(pieces).decode(errors="replace")
        parts = _CONTENT.split(text)
        return parts if len(parts) == len(messages) + 1 else []

    if not (plain := await between(PROBE[1:])):
        return None
    opening, after_system = (await between(PROBE))[:2] or (plain[0], "")
    # An opening with the template's own system prompt in it is read as a system message.
    own = after_system.strip() and after_system in plain[0]
    return Markers((opening,) if own else (opening, plain[0]), after_system, *plain[1:])


def transcript(messages: Sequence[Message]) -> str:
    """A conversation for a model that has no template."""
    turns = (_LABELS.get(m["role"], "") + m["content"].strip() + "\n\n" for m in messages)
    return "".join(turns) + _LABELS["assistant"]


def without_system(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no such role: its text opens the first question."""
    match messages:
        case [{"role": "system", "content": system}, first, *rest]:
            return [{**first, "content": f"{system}\n\n{first['content']}"}, *rest]
    return list(messages)
