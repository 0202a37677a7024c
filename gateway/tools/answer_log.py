"""Reads a JSON Lines file of logged prompts and answers. No error holds any of their text."""

import contextlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.gateway.shadow.exchange import (
    MAX_BYTES,
    MAX_CHARACTERS,
    Answer,
    Question,
    Skip,
    read_question,
)
from spectre.gateway.tools.terminal import ToolError

MAX_LINE = 4 * MAX_BYTES  # characters
ANSWER_KEYS = ("response", "completion", "output", "answer")
_ROLES = {"human": "user", "gpt": "assistant"}
_SHAPES = (
    'expected "messages" that end with the assistant\'s answer, "prompt" and "completion", or'
    ' "request" and "response"'
)


@dataclass(frozen=True, repr=False)
class Entry:
    model: str | None
    question: Question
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
    question, answer = read_question(request), _answer(response)
    if any(m["role"] == "user" and m.get("content") is None for m in question.messages):
        raise Skip("unreadable", 'a user\'s message has no "content"')
    if not (answer.text or answer.reasoning or answer.ids):
        raise Skip("tools" if answer.calls_tools else "too_short", "its answer has no text")
    return Entry(model if isinstance(model, str) else None, question, answer)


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
    answer = Answer()
    match response:
        case str() if response.startswith(("data: {", "data:{")):
            for line in response.encode(errors="replace").splitlines():
                answer.add_line(line)
        case str():
            answer.text = response[:MAX_CHARACTERS]
        case ({"role": _} as message) | [{"role": _} as message, *_]:
            answer.add(json.dumps({"choices": [{"message": message}]}).encode())
        case dict() | list():
            for event in response if isinstance(response, list) else [response]:
                answer.add(json.dumps(event).encode())
        case _:
            raise Skip("unreadable", "its answer is neither text, a message nor a response body")
    return answer
