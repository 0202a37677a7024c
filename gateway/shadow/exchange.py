"""A request and its answer, read from the bodies of a chat, a completion or /generate."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Reason = Literal[
    "route",
    "failed",
    "unreadable",
    "too_large",
    "too_short",
    "batch",
    "media",
    "tools",
    "reasoning",
    "untokenized",
    "no_drafter",
    "backlog",
    "interrupted",
]

MAX_BYTES = 2 << 20  # of a request, of a whole answer, and of one event
MAX_TOKENS = 2048  # of an answer: the rest is not replayed
MAX_CHARACTERS = 8 * MAX_TOKENS
TEMPLATE_OPTIONS = (
    *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"),
    "continue_final_message",
)
_MEDIA = ("image_data", "video_data", "audio_data", "input_embeds")

Ids = list[Annotated[int, Meta(ge=0, lt=1 << 21)]]


class Skip(Exception):
    """It cannot be replayed. The text holds nothing of the prompt or the answer."""

    def __init__(self, reason: Reason, why: str = "") -> None:
        super().__init__(why or reason)
        self.reason = reason


@dataclass(frozen=True, repr=False)
class Question:
    prompt: str | list[int] = ""  # counts where there are no messages
    messages: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # of the chat template
    cache_salt: str | None = None
    echo: bool = False  # the answer starts with the prompt


def read_question(body: Any) -> Question:
    if not isinstance(body, dict):
        raise Skip("unreadable", "the request is not a JSON object")
    if any(body.get(key) for key in _MEDIA):
        raise Skip("media")
    keys = body.get("cache_salt"), body.get("extra_key")  # either keeps a prefix cache apart
    salt = sha256(ascii(keys).encode()).hexdigest()[:32] if any(keys) else None
    if (messages := body.get("messages")) is not None:
        if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
            raise Skip("unreadable", '"messages" is not a list of {"role": ..., "content": ...}')
        for message in messages:
            text_of(message.get("content"))
        options = {key: body[key] for key in TEMPLATE_OPTIONS if body.get(key)}
        return Question(messages=messages, options=options, cache_salt=salt)
    prompt = body.get("input_ids") or body.get("prompt") or body.get("text")
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise Skip("batch")
        prompt = prompt[0]
    try:
        prompt = msgspec.convert(prompt, str | Ids)
    except (msgspec.ValidationError, UnicodeError):
        raise Skip("unreadable", 'it has no "messages", and no "prompt" of text or ids') from None
    return Question(prompt, cache_salt=salt, echo=bool(body.get("echo")))


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def text_of(content: Any) -> str:
    """Of a message."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Skip("unreadable", 'a message\'s "content" is neither text nor a list of parts')
    if not all(isinstance(part.get("text"), str) for part in content):
        raise Skip("media")
    return "".join(part["text"] for part in content)


class _Said(Struct):
    content: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct):
    index: int | None = None
    message: _Said | None = None
    delta: _Said | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Finish(Struct):
    type: str


class _Generated(Struct):
    completion_tokens: int = 0
    finish_reason: _Finish | None = None


class _Event(Struct):
    """A whole answer, or one piece of a stream. The last four fields are /generate's."""

    choices: list[_Choice] | None = None
    error: Any = None
    index: int | None = None
    text: str | None = None
    output_ids: Ids | None = None
    meta_info: _Generated | None = None


_decode = msgspec.json.Decoder(_Event | list[_Event], strict=False).decode


class Answer:
    """The first choice, put together from a body or from a stream's events."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self.ids: list[int] = []  # the target's own, where it gives them
        self.calls_tools = self.finished = False

    @property
    def full(self) -> bool:
        """More of it would not be replayed."""
        characters = len(self.text) + len(self.reasoning)
        return characters >= MAX_CHARACTERS or len(self.ids) >= MAX_TOKENS

    def add(self, data: bytes) -> bool:
        """Whether it brought more of the first choice."""
        try:
            event = _decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Skip("unreadable", "the answer is no body of a chat or a completion") from None
        if isinstance(event, list):  # of /generate, with several prompts or samples
            event = event[0] if event else _Event()
        if event.error:
            raise Skip("failed")
        if event.choices is None:
            return not event.index and self._add_generated(event)
        return any(self._add_choice(choice) for choice in event.choices if not choice.index)

    def add_line(self, line: bytes) -> bool:
        """As `add`, for a line of server-sent events."""
        name, _, data = line.partition(b":")
        return name == b"data" and data.strip() not in (b"", b"[DONE]") and self.add(data)

    def _add_choice(self, choice: _Choice) -> bool:
        said = choice.message or choice.delta or _Said(choice.text)
        text, reasoning = text_of(said.content), said.reasoning_content or said.reasoning or ""
        self._finish(choice.finish_reason)
        if self.calls_tools or self.full:  # the markup of a call is gone, so it ends the text
            return False
        self.text += text
        self.reasoning += reasoning
        self.calls_tools = bool(said.tool_calls)
        return bool(text or reasoning)

    def _add_generated(self, event: _Event) -> bool:
        """By a flag of the server, each event holds all so far or only what is new."""
        meta, ids, text = event.meta_info or _Generated(), event.output_ids or [], event.text or ""
        self._finish(meta.finish_reason.type if meta.finish_reason else None)
        if self.full:
            return False
        if ids and meta.completion_tokens:
            self.ids[max(0, meta.completion_tokens - len(ids)) :] = ids
        else:
            self.text = text if text.startswith(self.text) else self.text + text
        return bool(ids or text)

    def _finish(self, reason: str | None) -> None:
        if reason in ("abort", "error"):
            raise Skip("failed")
        self.finished = self.finished or bool(reason)
