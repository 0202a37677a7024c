"""A request's prompt, in the form that an engine's /tokenize takes."""

import json
from array import array
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import msgspec

from spectre.gateway.shadow import anthropic, responses
from spectre.gateway.shadow.limits import Ids, Skip
from spectre.gateway.shadow.messages import Json, text_of

_AS_CHAT = {"/v1/messages": anthropic.as_chat, "/v1/responses": responses.as_chat}
ROUTES = ("/v1/chat/completions", "/v1/completions", "/generate", "/invocations", *_AS_CHAT)
TEMPLATE_OPTIONS = (
    *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "reasoning"),
    *("continue_final_message", "response_format"),
)
MAX_NAME = 256  # characters of a model's or an adapter's name
_MEDIA = ("image_data", "video_data", "audio_data", "input_embeds")


@dataclass(frozen=True, repr=False)
class Prompt:
    """Text, ids or a chat. It has few objects at any size, so it is quick to pickle."""

    content: "str | array[int]" = ""  # counts where there is no chat
    chat: bytes = b""  # a JSON object: the messages, and the options of the chat template
    cache_salt: str | None = None
    echo: bool = False  # the answer starts with the prompt
    model: str = ""  # SGLang takes "base:adapter" here
    lora_path: str = ""

    def adapter(self, served_name: str) -> str:
        """As an SGLang server with adapters reads it. Empty for the base model."""
        if self.model.startswith(f"{served_name}:") or self.model == served_name:
            named = self.model[len(served_name) + 1 :]
        else:
            named = self.model.partition(":")[2]
        return named.strip() or self.lora_path


class _Tokens(msgspec.Struct):
    tokens: Ids


def parse_ids(reply: bytes) -> "array[int]":
    """The token ids in a reply of /tokenize."""
    try:
        return array("I", msgspec.json.decode(reply, type=_Tokens).tokens)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Skip("untokenized", "the target's /tokenize gave no token ids") from None


def parse_prompt(route: str, body: bytes) -> Prompt:
    """Raises Skip. Engines use Python's parser too, which takes more than strict JSON."""
    try:
        return read_prompt(route, json.loads(body))
    except (ValueError, RecursionError):
        raise Skip("unreadable", "the request is not JSON") from None


def read_prompt(route: str, body: Any) -> Prompt:
    if not isinstance(body, dict):
        raise Skip("unreadable", "the request is not a JSON object")
    if any(body.get(key) for key in _MEDIA):
        raise Skip("media")
    if body.get("session_params"):
        raise Skip("stored")
    keys = body.get("cache_salt"), body.get("extra_key")  # either keeps a prefix cache apart
    salt = sha256(ascii(keys).encode()).hexdigest()[:32] if any(keys) else None
    common = Prompt(
        cache_salt=salt, model=_name(body.get("model")), lora_path=_name(body.get("lora_path"))
    )
    if route in _AS_CHAT:
        try:
            body = _AS_CHAT[route](body)
        except (TypeError, KeyError, AttributeError):
            raise Skip("unreadable", f"the request is no body of {route}") from None
    if body.get("messages") is not None and not body.get("input_ids"):
        return replace(common, chat=_chat(body))
    return replace(common, content=_prompt(body), echo=bool(body.get("echo")))


def _name(value: Any) -> str:
    """A batch of one prompt has a list. Half of a surrogate pair could not go into the status."""
    name = value[0] if isinstance(value, list) and value else value
    return name[:MAX_NAME].encode(errors="replace").decode() if isinstance(name, str) else ""


def _chat(body: Json) -> bytes:
    messages = body["messages"]
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise Skip("unreadable", '"messages" is not a list of {"role": ..., "content": ...}')
    for message in messages:
        text_of(message.get("content"))
        if message["role"] == "user" and message.get("content") is None:
            raise Skip("unreadable", 'a user\'s message has no "content"')
    chat = {"messages": messages} | {key: body[key] for key in TEMPLATE_OPTIONS if body.get(key)}
    try:
        return msgspec.json.encode(chat)
    except UnicodeError:
        raise Skip("untokenized", "its text is not valid Unicode") from None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def _prompt(body: Json) -> "str | array[int]":
    prompt = body.get("input_ids") or body.get("prompt") or body.get("text")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise Skip("batch")
        prompt = prompt[0]
    try:
        return prompt if isinstance(prompt, str) else array("I", msgspec.convert(prompt, Ids))
    except msgspec.ValidationError:
        raise Skip("unreadable", 'it has no "messages", and no "prompt" of text or ids') from None
