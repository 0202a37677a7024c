"""One answer in each of the APIs that agents use. tests/engine/test_shadow.py has SGLang's own."""

import json

from tests.shadow.servers import event

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}


def request(path, *texts):
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    tide = {"name": "tide", "description": "High or low"}
    if path == MESSAGES:
        return {"messages": turns, "tools": [tide | {"input_schema": SCHEMA}]}
    tide["parameters"] = SCHEMA
    if path == RESPONSES:
        return {"input": turns, "tools": [{"type": "function", **tide}]}
    return {"messages": turns, "tools": [{"type": "function", "function": tide}]}


def reply(path, stream, reasoning="", text="", calls=(), tokens=None):
    """Each of `calls` is a name and the JSON of its arguments."""
    make = {CHAT: _chat, RESPONSES: _response, MESSAGES: _message}[path]
    whole, events = make(reasoning, text, calls, tokens)
    if not stream:
        return json.dumps(whole, separators=(",", ":"), ensure_ascii=False).encode()
    names = (f"event: {each['type']}\n" if "type" in each else "" for each in events)
    return b"".join(name.encode() + event(each) for name, each in zip(names, events, strict=True))


def _halves(text):
    return filter(None, (text[: len(text) // 2], text[len(text) // 2 :]))


def _chat(reasoning, text, calls, tokens):
    usage = {"usage": {"completion_tokens": tokens}}
    made = [{"index": 0, "function": {"name": name, "arguments": given}} for name, given in calls]
    said = {"reasoning_content": reasoning, "content": text or None, "tool_calls": made}
    deltas = [{"reasoning": half} for half in _halves(reasoning)]
    deltas += [{"content": half} for half in _halves(text)]
    for index, (name, given) in enumerate(calls):
        pieces = [{"name": name}, *({"name": None, "arguments": half} for half in _halves(given))]
        deltas += [{"tool_calls": [{"index": index, "function": piece}]} for piece in pieces]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"choices": []} | usage]
    return {"choices": [{"message": said, "finish_reason": "stop"}]} | usage, events


def _response(reasoning, text, calls, tokens):
    whole = {"status": "in_progress", "output": [], "error": None, "text": {"format": {}}}
    items, events = [], [{"type": "response.created", "response": whole}]
    for kind, part, said in (
        ("reasoning", "reasoning_text", reasoning),
        ("message", "output_text", text),
    ):
        if said:
            items.append({"type": kind, "content": [{"type": part, "text": said}]})
            events += [{"type": f"response.{part}.delta", "delta": half} for half in _halves(said)]
            events.append({"type": f"response.{part}.done", "text": said})
            events.append({"type": "response.output_item.done", "item": items[-1]})
    for name, given in calls:
        items.append({"type": "function_call", "name": name, "arguments": given})
        events.append({"type": "response.function_call_arguments.delta", "delta": given})
        done = {"type": "response.output_item.done", "output_index": len(items) - 1}
        events.append(done | {"item": items[-1]})
    whole = whole | {"status": "completed", "output": items, "usage": {"output_tokens": tokens}}
    return whole, [*events, {"type": "response.completed", "response": whole}]


def _message(reasoning, text, calls, tokens):
    blocks, events = [], [{"type": "message_start", "message": {"content": []}}]

    def add(whole, empty, kind, key, said):
        at = {"index": len(blocks)}
        blocks.append(whole)
        events.append({"type": "content_block_start", "content_block": whole | empty} | at)
        for half in _halves(said):
            events.append({"type": "content_block_delta", "delta": {"type": kind, key: half}} | at)

    for key, said in (("thinking", reasoning), ("text", text)):
        if said:
            add({"type": key, key: said}, {key: ""}, f"{key}_delta", key, said)
    for name, given in calls:
        use = {"type": "tool_use", "name": name, "input": json.loads(given)}
        add(use, {"input": {}}, "input_json_delta", "partial_json", given)
    usage = {"usage": {"output_tokens": tokens}}
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}} | usage)
    return {"type": "message", "role": "assistant", "content": blocks} | usage, events
