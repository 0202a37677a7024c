"""Reads a JSON Lines file of logged prompts and answers. No error holds any of their text."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.events import AnswerReader
from spectre.gateway.shadow.limits import MAX_BYTES, Skip
from spectre.gateway.shadow.prompt import Prompt, read_prompt
from spectre.gateway.tools.terminal import ToolError

MAX_LINE = 4 * MAX_BYTES  # characters
ANSWER_KEYS = ("response", "completion", "output", "answer")
_STREAM = re.compile(r"(event: ?[\w.]+\r?\n)?data: ?\{")
_ROLES = {"human": "user", "gpt": "assistant"}
_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")  # Anthropic's
_SHAPES = (
    'expected "messages" that end with the assistant\'s answer, "prompt" and "completion", or'
    ' "request" and "response"'
)


@dataclass(frozen=True, repr=False)
class Entry:
    model: str | None
    prompt: Prompt
    answer: Answer


def read(path: Path) -> Iterator[tuple[int, Entry | Skip]]:
    """Each line that is not blank, with its number. The file is never held whole."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            file = io.TextIOWrapper(raw, encoding, "surrogateescape")
            for number, line in enumerate(_lines(file), 1):
                try:
                    if line is None:
                        raise Skip("too_large", f"it has over {MAX_LINE >> 20} million characters")
                    if line := line.strip().strip("\ufeff\x1a"):
                        yield number, _entry(_parse(line))
                except Skip as skip:
                    yield number, skip
    except OSError as error:
        raise ToolError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ToolError(f"{path} is not text; save it as UTF-8") from None


def _lines(file: io.TextIOBase) -> Iterator[str | None]:
    while line := file.readline(MAX_LINE):
        whole = len(line) < MAX_LINE
        while len(line) == MAX_LINE and not line.endswith("\n"):
            line = file.readline(MAX_LINE)
        yield line if whole else None


def _parse(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeError:
        why = "it is not UTF-8; unpack the file, or save it as UTF-8"
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        why = f"it is not one whole JSON value: {problem} at column {error.colno}"
        if line in ("[", "{", "[{"):
            why = "a record spans lines; `jq -c` puts each on one, and `jq -c '.[]'` an array's"
    except (RecursionError, ValueError):
        why = "its JSON is nested too deeply, or has a vast number"
    raise Skip("unreadable", why)


def _entry(record: Any) -> Entry:
    if isinstance(record, list):
        if any(isinstance(item, dict) and "role" not in item for item in record):
            raise Skip("unreadable", "it is an array of records; `jq -c '.[]'` puts each on a line")
        record = {"messages": record}
    if not isinstance(record, dict):
        raise Skip("unreadable", _SHAPES)
    # Tables exported as JSON give every row every column, with nulls.
    record = {key: value for key, value in record.items() if value is not None}
    request = _body(record["request"]) if "request" in record else record
    if not isinstance(request, dict):
        raise Skip("unreadable", '"request" is not the JSON body of a request')
    if turns := _conversation(request):
        request = request | {"messages": turns}
    response = next((record[key] for key in ANSWER_KEYS if key in record), None)
    if response is None:
        match request.get("messages"):
            case [*messages, {"role": "assistant"} as last] if messages:
                request, response = request | {"messages": messages}, last
            case _:
                raise Skip("unreadable", f"it has no answer: {_SHAPES}")
    elif "request" in record:
        response = _body(response)
    model = request.get("model") or record.get("model")
    try:
        prompt = read_prompt(_route(request, "request" in record), request)
        answer = _answer(response)
    except RecursionError:
        raise Skip("unreadable", "its JSON is nested too deeply") from None
    if not (answer.characters or answer.ids):
        raise Skip("too_short", "its answer has no text")
    return Entry(model if isinstance(model, str) else None, prompt, answer)


def _route(request: dict[str, Any], is_body: bool) -> str:
    """Logs seldom say. In a row that is no request's body, "input" may mean anything."""
    if is_body and "input" in request and not request.keys() & {"messages", "prompt"}:
        return "/v1/responses"
    messages, tools = _objects(request, "messages"), _objects(request, "tools")
    blocks = [block for message in messages for block in _objects(message, "content")]
    as_openai = any("function" in tool for tool in tools) or any(
        message.get("tool_calls") or message.get("content") is None for message in messages
    )
    as_anthropic = (
        isinstance(request.get("system"), str | list)
        or (is_body and isinstance(request.get("thinking"), dict))
        or any("input_schema" in tool for tool in tools)
        or any(block.get("type") in _BLOCKS for block in blocks)
    )
    return "/v1/messages" if messages and as_anthropic and not as_openai else "/v1/chat/completions"


def _objects(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = parent.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _body(value: Any) -> Any:
    """Loggers keep a body as a string, or beside its status and headers."""
    if isinstance(value, dict) and "body" in value:
        value = value["body"]
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _conversation(request: dict[str, Any]) -> list[Any]:
    """Messages under another name, or as ShareGPT has them."""
    turns = request.get("conversations") or request.get("conversation") or request.get("prompt")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return []
    return [
        {"role": _ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        if "from" in turn
        else turn
        for turn in turns
    ]


def _answer(response: Any) -> Answer:
    reader = AnswerReader()
    match response:
        case str() if _STREAM.match(response):
            for line in response.encode(errors="replace").splitlines():
                reader.read_line(line)
        case str():
            reader.answer.add_text(response)
        case ({"role": _} as message) | [{"role": _} as message, *_]:
            reader.read(_encode({"choices": [{"message": message}]}))
        case dict() | list():
            for event in response if isinstance(response, list) else [response]:
                reader.read(_encode(event))
        case _:
            raise Skip("unreadable", "its answer is neither text, a message nor a response body")
    return reader.answer


def _encode(value: Any) -> bytes:
    """With no escapes, which the arguments of a tool call would keep."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")
