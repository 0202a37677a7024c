"""Prompt files: Spec-Bench, ShareGPT, OpenAI messages or plain lines."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

from spectre.gateway.tools.terminal import ToolError, log

Messages = list[dict[str, Any]]

UNGROUPED = "ungrouped"
# Spec-Bench reports these eight as one group.
MT_BENCH = (
    "coding",
    "extraction",
    "humanities",
    "math",
    "reasoning",
    "roleplay",
    "stem",
    "writing",
)
_ROLES = {"human": "user", "user": "user", "system": "system"}  # ShareGPT's; the rest are models
_JSON_START = re.compile(r"""\s*(\{\s*["']|\[\s*[{\["])""")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joined files have byte order marks inside


@dataclass(frozen=True)
class Prompt:
    place: str  # in its file; reports name this, never the text
    group: str
    messages: Messages


def load(path: Path | None) -> list[Prompt]:
    """The prompts of a file, or the built-in ones."""
    source = path or files("spectre.gateway.tools.bench") / "prompts.jsonl"
    try:
        text = _decode(source.read_bytes())
        named_json = source.name.lower().endswith((".json", ".jsonl", ".ndjson"))
        prompts = _from_json(text) if named_json or _JSON_START.match(text) else _from_lines(text)
    except OSError as error:
        raise ToolError(f"cannot read {source}: {error.strerror}") from None
    except ValueError as error:
        raise ToolError(f"{source}: {error}") from None
    if not prompts:
        raise ToolError(f"{source} holds no prompts")
    return prompts


def choose(prompts: list[Prompt], per_group: int | None) -> list[Prompt]:
    """Groups take turns, so that a run cut short is still balanced."""
    groups: dict[str, list[Prompt]] = defaultdict(list)
    for prompt in prompts:
        groups[prompt.group].append(prompt)
    if per_group is not None:
        for name, members in groups.items():
            if len(members) < per_group:
                log(f"warning: group {name} has only {len(members)} of {per_group} prompts")
            # By hash, not by place: files are sorted by topic. A larger choice holds a smaller.
            members[:] = sorted(members, key=_digest)[:per_group]
    return [prompt for turn in zip_longest(*groups.values()) for prompt in turn if prompt]


def _digest(prompt: Prompt) -> bytes:
    return hashlib.sha256(json.dumps(prompt.messages, sort_keys=True).encode()).digest()


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    if encoding not in ("utf-16", "utf-32"):  # with no byte order mark, it has only guessed
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8: save the file as uncompressed UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes: save the file as uncompressed UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _from_lines(text: str) -> list[Prompt]:
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return [Prompt(f"line {n}", UNGROUPED, _user(line)) for n, line in enumerate(lines, 1) if line]


def _from_json(text: str) -> list[Prompt]:
    prompts, empty = [], []
    for place, record in _records(text):
        try:
            messages = _messages(record)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if messages:
            prompts.append(Prompt(place, _group(record), messages))
        else:
            empty.append(place)
    if empty:  # the public ShareGPT dumps have some
        log(f"warning: skipped {len(empty)} with no user message, the first at {empty[0]}")
    return prompts


def _records(text: str) -> Iterator[tuple[str, Any]]:
    """JSON Lines, one array, or values that each span lines."""
    decoder = json.JSONDecoder()
    start, end, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        new_lines = text.count("\n", start, gap.end())
        start, line = gap.end(), line + new_lines
        place = f"line {line}" if new_lines or not end else f"character {start + 1}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{where} is not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply") from None
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"{place}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield place, value


def _is_chat(value: Any) -> bool:
    return _all_have(value, "role") and bool(value)


def _all_have(value: Any, *keys: str) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str) for item in value for key in keys
    )


def _messages(record: Any) -> Messages:
    # Tables exported as JSON give every row every column, with nulls.
    if isinstance(record, dict):
        record = {key: value for key, value in record.items() if value is not None}
    match record:
        case str(text) | {"turns": [str(text), *_]}:
            return _user(text)
        case {"turns": []}:
            return []
        case {"turns": _}:
            raise ValueError('"turns" must be a list of strings')
        case {"conversations": turns}:
            return _first_turn(turns)
        case {"messages": chat} | {"body": {"messages": chat}} | (list() as chat):
            return _without_last_answer(chat)
        case {"prompt": str(text)}:
            return _user(text)
    found = f"the keys {list(record)[:8]}" if isinstance(record, dict) else type(record).__name__
    raise ValueError(f'expected "turns", "conversations", "messages" or "prompt", found {found}')


def _user(text: str) -> Messages:
    return [{"role": "user", "content": text}] if text.strip() else []


def _first_turn(turns: Any) -> Messages:
    if _all_have(turns, "from", "value"):
        said = [(turn["from"], turn["value"]) for turn in turns]
    elif _all_have(turns, "role", "content"):
        said = [(turn["role"], turn["content"]) for turn in turns]
    else:
        raise ValueError('"conversations" must be a list of {"from": ..., "value": ...}')
    system = []
    for speaker, text in said:
        role = _ROLES.get(speaker.strip().lower())
        if role == "system":
            system.append({"role": role, "content": text})
        elif role == "user" and text.strip():
            return system + _user(text)
    return []


def _without_last_answer(chat: Any) -> Messages:
    if not _all_have(chat, "role"):
        raise ValueError('"messages" must be a list of {"role": ..., "content": ...}')
    messages = list(chat)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages if any(message["role"] == "user" for message in messages) else []


def _group(record: Any) -> str:
    category = record.get("category") if isinstance(record, dict) else None
    name = "" if category is None else str(category).strip()
    if name.lower() in MT_BENCH and record.get("turns"):
        return "mt_bench"
    return name or UNGROUPED
