"""Makes the config's JSON Schema from schema.py. After a change there, run:

python -m spectre.gateway.config.json_schema > gateway/config.schema.json
"""

import json
import re
from typing import Any, get_args

from spectre.gateway.config import values
from spectre.gateway.config.schema import Config, Key, Model, keys

Schema = dict[str, Any]

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_SWITCH = ("on", "off", "yes", "no", "true", "false")
_PORT = {"type": "integer", "minimum": 1, "maximum": 65535}
_VARIABLE = {
    "description": "${NAME} or ${NAME:-default}, from the environment.",
    "type": "string",
    "pattern": r"\$\{[^{}]+\}",
}


def _any_case(*words: str) -> str:
    """A pattern for these words. JSON Schema's patterns have no flag for that."""
    pattern = "|".join(map(re.escape, words))
    return re.sub("[a-z]", lambda letter: f"[{letter[0].upper()}{letter[0]}]", pattern)


def _written(pattern: str, *typed: Schema) -> Schema:
    """A value of one of YAML's own types, or text that matches, or a variable."""
    text = {"type": "string", "pattern": rf"^\s*(?:{pattern})\s*$"}
    return {"anyOf": [*typed, text, {"$ref": "#/definitions/variable"}]}


def _choice(literal: object) -> Schema:
    words = get_args(literal)
    if "on" not in words:
        return _written(_any_case(*words), {"enum": words})
    spellings = dict.fromkeys(words + _SWITCH)
    return _written(_any_case(*spellings), {"enum": [*words, True, False]})


def _number(**bounds: int) -> Schema:
    return {"type": "number", **bounds}


# What each parser of values.py takes, as nearly as a schema can say it.
_FORMS: dict[Any, Schema] = {
    values.name: {"type": ["string", "number", "boolean"], "minLength": 1},
    values.key: _written("[!-~]+", {"type": ["number", "boolean"]}),
    values.address: _written(r"(?:\S+:)?[0-9]{1,5}/*", _PORT),
    values.url: _written(rf"(?:{_any_case('https')}?://)?(?![^/]*://)[^\s,?#@]+", _PORT),
    values.route: _written(r"(?!.*verify_tokens)/?[\w.-]+(?:/[\w.-]+)*/?"),
    values.mode: _choice(values.Mode),
    values.engine: _choice(values.EngineKind),
    values.method: _choice(values.Method),
    values.lend: _choice(values.Lend),
    values.lookup: _choice(values.LookUp),
    values.share: _written(
        rf"{_NUMBER}\s*%?|{_any_case(*_SWITCH)}", _number(minimum=0, maximum=1), {"type": "boolean"}
    ),
    values.kept_share: _written(rf"{_NUMBER}\s*%?", _number(exclusiveMinimum=0, maximum=1)),
    values.slowdown: _written(rf"{_NUMBER}\s*%?", _number(minimum=0, exclusiveMaximum=1)),
    values.count: _written("[0-9][0-9_]*", {"type": "integer", "minimum": 1}),
    values.window: _written("[0-9][0-9_]*", {"type": "integer", "minimum": 32}),
    values.size: _written(r"[0-9_.]+\s*(?:[KkMmGg][Ii]?)?[Bb]?", _number(minimum=1024)),
    values.seconds: _written(
        rf"{_NUMBER}\s*(?:{_any_case('ms', 's', 'min', 'm', 'h')})?", _number(minimum=0)
    ),
}


def _section(section: type) -> Schema:
    required = [name for name, key in keys(section).items() if key.required]
    schema: Schema = {"type": ["object", "null"], "additionalProperties": False}
    if required:
        schema |= {"type": "object", "required": required}
    if section is Model:
        schema["not"] = {"required": ["key", "key_file"]}
    return schema | {"properties": {name: _property(key) for name, key in keys(section).items()}}


def _property(key: Key) -> Schema:
    about: Schema = {"description": key.description}
    if key.default is not None:
        about["default"] = key.default
    if isinstance(key.kind, type):
        section = _section(key.kind)
        if key.shape == "mapping":
            return about | {"type": "object", "minProperties": 1, "additionalProperties": section}
        return about | section
    item = {"$ref": f"#/definitions/{key.kind.__name__}"}
    if key.shape == "one":
        return about | {"allOf": [item]}  # draft 7 ignores what stands beside a $ref
    array = {"type": "array", "items": item, "uniqueItems": True}
    if key.shape == "nonempty list":
        return about | {"anyOf": [array | {"minItems": 1}, item]}
    return about | {"anyOf": [array, item, {"type": "null"}]}


def render() -> str:
    forms = {parse.__name__: form for parse, form in _FORMS.items()}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Made by `python -m spectre.gateway.config.json_schema`. Do not edit.",
        "title": "SPECTRE gateway config",
        "description": "`spectre check` also finds dangling names, missing files and unset"
        " variables.",
        **_section(Config),
        "definitions": {"variable": _VARIABLE, **forms},
    }
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(render())
