"""The parts of a chat request, in the shape of /v1/chat/completions."""

from typing import Any

from spectre.gateway.shadow.limits import Skip

Json = dict[str, Any]

_MEDIA = ("image", "audio", "video", "file", "document")  # in a part's type, or else in its keys


def text_of(content: Any, between: str = "") -> str:
    """A message's text. Parts that are neither text nor media, such as a refusal, add nothing."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Skip("unreadable", 'a message\'s "content" is neither text nor a list of parts')
    kinds = (str(part.get("type") or list(part)) for part in content)
    if any(word in kind for kind in kinds for word in _MEDIA):
        raise Skip("media")
    return between.join(part["text"] for part in content if isinstance(part.get("text"), str))


def content_of(content: Any) -> str | list[Json]:
    """Several parts stay apart, since each template joins them in its own way."""
    text = text_of(content)
    if not isinstance(content, list) or len(content) < 2:
        return text
    return [{"type": "text", "text": part["text"]} for part in content if "text" in part]


def function(name: str, description: str | None, parameters: Any) -> Json:
    """An entry of `tools`."""
    fields = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def with_one_system(messages: list[Json], between: str) -> list[Json]:
    """Most templates take only one system message, and only at the start."""
    texts = [text_of(each["content"], between) for each in messages if each["role"] == "system"]
    system = between.join(filter(None, texts))
    rest = [each for each in messages if each["role"] != "system"]
    return [{"role": "system", "content": system}, *rest] if system else rest
