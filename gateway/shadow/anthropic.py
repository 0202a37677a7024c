"""A request to /v1/messages, as the chat request that SGLang turns it into."""

import json
from collections.abc import Iterator
from itertools import groupby

from spectre.gateway.shadow.messages import (
    Json,
    content_of,
    function,
    named_choice,
    tool_call,
    tool_result,
    with_one_system,
)

_CHOICES = {"any": "required", "none": "none"}


def as_chat(body: Json) -> Json:
    messages = [{"role": "system", "content": body.get("system")}]
    for message in body["messages"]:
        messages += _turns(message)
    chat: Json = {"messages": with_one_system(messages, "\n")}
    chat["tools"] = [
        function(tool["name"], tool.get("description") or "", tool["input_schema"])
        for tool in body.get("tools") or ()
        if "input_schema" in tool  # the others are Anthropic's own, and the engine drops them
    ]
    if chat["tools"] and (choice := body.get("tool_choice")):
        kind = choice["type"]
        chat["tool_choice"] = named_choice(choice["name"]) if kind == "tool" else _CHOICES.get(kind)
    if thinking := body.get("thinking"):
        enabled = thinking["type"] != "disabled"
        chat["chat_template_kwargs"] = {"thinking": enabled, "enable_thinking": enabled}
    effort = (body.get("output_config") or {}).get("effort")
    chat["reasoning_effort"] = "max" if effort == "xhigh" else effort
    return chat


def _turns(message: Json) -> Iterator[Json]:
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        yield {"role": role, "content": blocks}
    elif role == "assistant":
        yield _assistant(blocks)
    else:
        for are_results, run in groupby(blocks, lambda block: block["type"] == "tool_result"):
            if are_results:
                yield from (
                    tool_result(b["tool_use_id"], content_of(b.get("content"))) for b in run
                )
            else:
                yield {"role": role, "content": content_of(list(run))}


def _assistant(blocks: list[Json]) -> Json:
    def of_type(kind: str) -> list[Json]:
        return [block for block in blocks if block["type"] == kind]

    turn: Json = {"role": "assistant", "content": content_of(of_type("text"))}
    if thoughts := of_type("thinking"):
        turn["reasoning_content"] = "\n".join(block["thinking"] for block in thoughts)
    if uses := of_type("tool_use"):
        turn["tool_calls"] = [
            tool_call(use["id"], use["name"], json.dumps(use.get("input") or {})) for use in uses
        ]
    return turn
