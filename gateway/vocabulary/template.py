"""A chat template as the text that it puts around messages: enough to read and write prompts."""

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from spectre.gateway.vocabulary.reasoning import TAG, THINK, Marks, Mode

Role = Literal["system", "user", "assistant"]  # a tool's result counts as the user's

SCAN = 1 << 13  # bytes that are searched between two turns of the event loop
LONGEST_HEADER = 512  # bytes
ANY = b"\0"  # in a header, the place of a tool's name or a call's id
# Tokens that start a text. No route names a model's own.
BOS = (
    *(b"<|begin_of_text|>", b"<bos>", b"<s>", b"<|startoftext|>", b"<BOS_TOKEN>"),
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>".encode(),
)


class Turn(NamedTuple):
    """A message, by its place in a prompt's bytes."""

    role: Role
    start: int
    end: int
    mode: Mode | None = None  # what the reasoning markers before `start` say
    markers: int = 0  # where those start, in the last turn


@dataclass(frozen=True)
class Frames:
    """What a template writes around messages, in one thinking mode."""

    before_system: bytes
    before_user: bytes  # where there is no system message
    after_system: bytes
    after_user: bytes  # before an earlier answer
    after_assistant: bytes
    before_answer: bytes  # up to any reasoning marker


@dataclass(frozen=True)
class Template:
    plain: Frames
    thinking: Frames
    headers: Mapping[bytes, Role]  # the text that starts a message
    footers: tuple[bytes, ...] = ()  # and that ends one, the longest first
    turn_end: bytes = b""
    tags: frozenset[bytes] = frozenset()  # all that it writes
    marks: Marks | None = None  # None: it writes no reasoning markers
    opened: bytes = THINK.open + b"\n"  # starts the reasoning
    closing: bytes = b"\n" + THINK.close + b"\n\n"  # ends it
    closed: bytes = b""  # starts an answer that has none

    @property
    def bos(self) -> bytes:
        return next((name for name in BOS if self.plain.before_user.startswith(name)), b"")

    def is_like(self, other: "Template") -> bool:
        """Whether their messages look alike. Default system prompts and thinking do not count."""
        return self._outline == other._outline

    async def read(self, prompt: bytes) -> list[Turn]:
        """The messages, the last being the answer so far. None for a prompt of another kind."""
        frames = self.plain
        turns = []
        start, whole = _skip(prompt, frames.before_system)
        at = start if whole and frames.after_system.strip() else 0
        if not whole:
            start = max(start, _skip(prompt, frames.before_user)[0])
        role: Role = "system"
        while at < len(prompt):
            limit = at + SCAN
            for found in self._header.finditer(prompt, at, limit + LONGEST_HEADER):
                if found.start() >= limit:
                    break
                following = self.headers[self._ordered[(found.lastindex or 1) - 1]]
                if (role, following) == ("system", "assistant"):
                    role = "user"
                turns += self._message(role, prompt, start, found.start())
                role, start = following, found.end()
            at = max(limit, start)
            await asyncio.sleep(0)
        if role != "assistant":
            return []
        markers = len(prompt) - len(prompt[start:].lstrip())
        mode, start = (self.marks or THINK).read(prompt, markers)
        return [*turns, Turn("assistant", start, len(prompt), mode, markers)]

    def write(self, turns: Sequence[Turn], thinking: bool) -> Iterator[bytes | Turn]:
        """The messages with this template's text around them."""
        frames = self.thinking if thinking else self.plain
        before: Turn | None = None
        for turn in turns:
            ask = frames.before_answer + self.answer_start(turn.mode)
            if before and before.role == turn.role:  # many templates insist on taking turns
                yield self.closing if before.mode == "thinking" else b"\n\n"
            elif turn.role == "system":
                yield frames.before_system
            elif before and before.role == "assistant":
                yield frames.after_assistant
            else:
                frame = b""
                if before is None or before.role == "system":
                    frame = frames.after_system if before else frames.before_user
                if turn.role == "assistant":
                    earlier = turn is not turns[-1] and turn.mode != "thinking"
                    frame += frames.after_user if earlier else ask
                yield frame
            yield (before := turn)

    def answer_start(self, mode: Mode | None) -> bytes:
        return {"thinking": self.opened, "answering": self.closed, None: b""}[mode]

    def _message(self, role: Role, prompt: bytes, start: int, end: int) -> list[Turn]:
        """Without its markers and the whitespace around it. None if that leaves nothing."""
        mode = None
        if role == "assistant":
            mode, start = (self.marks or THINK).read(prompt, start)
        text = prompt[start:end].rstrip()
        footer = next((footer for footer in self.footers if text.endswith(footer)), b"")
        text = text.removesuffix(footer).rstrip()
        end = start + len(text)
        return [Turn(role, end - len(text.lstrip()), end, mode)] if text else []

    @cached_property
    def _outline(self) -> list[bytes]:
        frames = self.thinking
        return [b"".join(text.split()) for text in (frames.after_assistant, frames.before_answer)]

    @cached_property
    def _ordered(self) -> list[bytes]:
        return sorted(self.headers, key=len, reverse=True)

    @cached_property
    def _header(self) -> re.Pattern[bytes]:
        # With its group at the end, each starts with a literal, which is far faster to find.
        return re.compile(b"|".join(_pattern(header) + b"()" for header in self._ordered))


_QUESTION, _ANSWER = b"\n\nQuestion: ", b"\n\nAnswer:\n"
_LABELS = Frames(b"", _QUESTION.lstrip(), _QUESTION, _ANSWER, _QUESTION, _ANSWER)
TRANSCRIPT = Template(_LABELS, _LABELS, {})  # only written, for a model that has no template


def _pattern(header: bytes) -> bytes:
    """Tokenizers add and remove whitespace beside special tokens."""
    words = TAG.sub(rb" \g<0> ", header).split()
    return rb"\s{0,4}".join(map(re.escape, words)).replace(ANY, rb"[^\s<>\[\]]{1,128}")


def _skip(prompt: bytes, opening: bytes) -> tuple[int, bool]:
    """Past the tags and lines of `opening` that the prompt starts with, and if those are all."""
    at = 0
    for part in filter(None, map(bytes.strip, TAG.sub(rb"\n\g<0>\n", opening).splitlines())):
        found = prompt.find(part, at, at + len(part) + 8)
        if found < 0 or prompt[at:found].strip():
            return at, False
        at = found + len(part)
    return at, True
