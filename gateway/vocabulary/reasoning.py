"""The markers that models put around their reasoning."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Mode = Literal["thinking", "answering"]

# Text that may be one special token.
TAG = re.compile(rb"<[^\s<>]{1,48}>|\[/?[A-Za-z_]{3,32}\]")


@dataclass(frozen=True)
class Marks:
    open: bytes
    close: bytes
    skip: bytes = b""  # starts an answer that has no reasoning, where `close` alone does not
    close_for_call: bytes = b""  # ends the reasoning before a tool call, where `close` does not

    @property
    def tag(self) -> bytes:
        """The token that `open` starts with."""
        found = TAG.match(self.open)
        return found[0] if found else self.open

    def read(self, text: bytes, start: int = 0) -> tuple[Mode | None, int]:
        """What the markers at the start of an answer say, and where they end."""
        found = self._start.match(text, start)
        if found is None:
            return None, start
        return ("thinking" if found[1] else "answering"), found.end()

    def cut(self, text: bytes) -> tuple[bytes, bytes]:
        """Before the first marker, and from there on."""
        places = [text.find(mark) for mark in (self.open, self.close, self.skip or self.close)]
        first = min((place for place in places if place >= 0), default=len(text))
        return text[:first], text[first:]

    @cached_property
    def _start(self) -> re.Pattern[bytes]:
        parts = map(re.escape, (self.open, self.close, self.skip or self.close, self.open))
        return re.compile(rb"\s{0,8}(?:(?:%b\s{0,8})?%b|%b|(%b))\s{0,8}" % tuple(parts))


THINK = Marks(b"<think>", b"</think>")
KNOWN = (
    THINK,
    Marks(  # gpt-oss
        b"<|channel|>analysis<|message|>",
        b"<|end|><|start|>assistant<|channel|>final<|message|>",
        skip=b"<|channel|>final<|message|>",
        close_for_call=b"<|end|><|start|>assistant<|channel|>commentary",
    ),
    Marks(b"<|channel>thought\n", b"<channel|>"),  # Gemma 4
    Marks(b"[THINK]", b"[/THINK]"),  # Mistral
    Marks(b"<seed:think>", b"</seed:think>"),
    Marks(b"<mm:think>", b"</mm:think>"),  # MiniMax-M3
    Marks(b"<|START_THINKING|>", b"<|END_THINKING|>"),  # Cohere
    Marks(  # Kimi K3
        b"<|open|>think<|sep|>",
        b"<|close|>think<|sep|><|open|>response<|sep|>",
        skip=b"<|open|>response<|sep|>",
    ),
)


def marks_in(text: bytes) -> Marks | None:
    return next((marks for marks in KNOWN if marks.cut(text)[1]), None)
