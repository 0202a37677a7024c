"""A request to /v1/responses, as the chat request that SGLang turns it into."""

import json
from collections.abc import Iterator
from itertools import groupby

from spectre.gateway.shadow.limits import Skip
from spectre.gateway.shadow.messages import (
    Json,
    content_of,
    function,
    named_choice,
    text_of,
    tool_call,
    tool_result,
    with_one_system,
)

_KEPT_BY_THE_ENGINE = ("previous_response_id", "conversation", "background")
# A custom tool takes free text. The model sees it as a function of one string.
_CUSTOM_INPUT = {"type": "string", "description": "The freeform text payload for this tool."}
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": _CUSTOM_INPUT},
    "required": ["input"],
    "additionalProperties": False,
}


def as_chat(body: Json) -> Json:
    if any(body.get(key) for key in _KEPT_BY_THE_ENGINE):
        raise Skip("stored")
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages = [{"role": "system", "content": body.get("instructions")}]
    for are_answers, run in groupby(map(_message, items), lambda m: m["role"] == "assistant"):
        turns = list(run)
        messages += [_joined(turns)] if are_answers else turns
    chat: Json = {"messages": with_one_system(messages, "\n\n"), "tools": list(_tools(body))}
    if chat["tools"]:
        choice = body.get("tool_choice")
        is_named = isinstance(choice, dict) and "name" in choice
        chat["tool_choice"] = named_choice(body["tool_choice"]["name"]) if is_named else choice
    chat["reasoning_effort"] = (body.get("reasoning") or {}).get("effort")
    chat["chat_template_kwargs"] = body.get("chat_template_kwargs")
    return chat


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def _tools(body: Json) -> Iterator[Json]:
    for tool in body.get("tools") or ():
        if tool["type"] == "function":
            entry = function(tool["name"], tool.get("description"), tool.get("parameters"))
            entry["function"]["strict"] = bool(tool.get("strict"))
            yield entry
        elif tool["type"] == "custom":
            yield function(tool["name"], tool.get("description"), _CUSTOM_PARAMETERS)


def _message(item: Json) -> Json:
    call_id = item.get("call_id") or item.get("id") or ""
    match item.get("type") or "message":
        case "message" if item["role"] == "developer":
            text = text_of(item["content"], "\n\n")
            return {"role": "system", "content": f"Developer instructions:\n{text}"}
        case "message":
            return {"role": item["role"], "content": content_of(item["content"])}
        case "reasoning":
            text = text_of(item.get("summary"), "\n") or text_of(item.get("content"), "\n")
            return {"role": "assistant", "reasoning_content": text}
        case "function_call":
            call = tool_call(call_id, item["name"], item.get("arguments") or "{}")
        case "custom_tool_call":
            call = tool_call(call_id, item["name"], custom_arguments(item["input"]))
        case "function_call_output" | "custom_tool_call_output":
            return tool_result(call_id, text_of(item.get("output")))
        case "item_reference":
            raise Skip("stored")
        case _:
            raise Skip("tools", "its input has an item of a built-in tool")
    return {"role": "assistant", "tool_calls": [call]}


def _joined(parts: list[Json]) -> Json:
    """One turn of the assistant comes as several items."""
    texts = (text_of(part.get("content")) for part in parts)
    turn: Json = {"role": "assistant", "content": "\n\n".join(filter(None, texts))}
    if thoughts := "\n".join(filter(None, (part.get("reasoning_content") for part in parts))):
        turn["reasoning_content"] = thoughts
    if calls := [call for part in parts for call in part.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn
