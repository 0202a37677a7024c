"""YAML as a tree that knows its lines.

Every scalar stays text until the key that owns it parses it, so a model may be called `no` or
`1.10`, and a variable's value is never read as YAML.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import yaml

from spectre.gateway.config.schema import ConfigError
from spectre.gateway.config.values import nearest

T = TypeVar("T")

_VARIABLE = re.compile(r"\$?\$\{[^{}\n]*\}")
# `[${A}]` is not YAML, so each variable is parsed as a number between two private-use characters.
_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_INVISIBLE = re.compile("[\ufeff\u200b\u2060\x1a]")
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_MAX_MERGES = 64


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    return _INVISIBLE.sub("", data.decode(json.detect_encoding(data), errors="replace"))


@dataclass(frozen=True)
class Node:
    file: str
    variables: list[str]
    tree: yaml.Node
    line: int
    place: str = ""  # as in "models.big.urls"

    def error(self, message: str) -> ConfigError:
        place = f"{self.place}: " if self.place else ""
        return ConfigError(f"{self.file}:{self.line}: {place}{message}")

    @property
    def empty(self) -> bool:
        return self.tree.tag == _NULL

    def value(self, parse: Callable[[str], T]) -> T:
        if self.empty:
            raise self.error("has no value")
        try:
            return parse(self._text())
        except ValueError as error:
            raise self.error(str(error)) from None

    def items(self) -> list["Node"]:
        """A list, or one item without a list."""
        if isinstance(self.tree, yaml.SequenceNode):
            return [self._at(item, item, self.place) for item in self.tree.value]
        return [] if self.empty else [self]

    def values(self, parse: Callable[[str], T]) -> tuple[T, ...]:
        found: list[T] = []
        for item in self.items():
            if (value := item.value(parse)) in found:
                raise item.error(f"item {len(found) + 1} repeats item {found.index(value) + 1}")
            found.append(value)
        return tuple(found)

    def fields(
        self, known: Collection[str] | None = None, elsewhere: Mapping[str, str] | None = None
    ) -> dict[str, "Node"]:
        """`elsewhere` says where keys belong that are right, but not here."""
        found: dict[str, Node] = {}
        layers = [self]
        for layer in layers:  # grows by each `<<`; earlier layers win
            if len(layers) > _MAX_MERGES:
                raise self.error("`<<` merges a mapping into itself")
            found = layer._own_fields(layers) | found
        for name, node in found.items():
            if known is not None and name not in known:
                home = (elsewhere or {}).get(name)
                hint = f"it belongs {home}" if home else nearest(name, known)
                # In `{key:secret}` all of it is the name.
                shown = name.partition(":")[0]
                problem = f"unknown key {name!r}; {hint}"
                if shown != name:
                    problem = f"put a space after the colon of {shown!r}"
                raise replace(node, place=self.place).error(problem)
        return found

    def _own_fields(self, layers: list["Node"]) -> dict[str, "Node"]:
        if self.empty:
            return {}
        if not isinstance(self.tree, yaml.MappingNode):
            raise self.error("expected lines of `name: value`, with a space after the colon")
        own: dict[str, Node] = {}
        for key, value in self.tree.value:
            label = self._at(key, key, self.place)
            if key.tag == _MERGE:
                layers += self._at(value, key, self.place).items()
                continue
            name = label._text()
            if name in own:
                raise label.error(f"{name!r} is already set on line {own[name].line}")
            own[name] = self._at(value, key, f"{self.place}.{name}" if self.place else name)
        return own

    def _at(self, tree: yaml.Node, where: yaml.Node, place: str) -> "Node":
        return Node(self.file, self.variables, tree, where.start_mark.line + 1, place)

    def _text(self) -> str:
        if not isinstance(self.tree, yaml.ScalarNode):
            raise self.error("expected one value, not a list or a mapping")
        text: str = self.tree.value
        if "\ufffd" in text:
            raise self.error("is not valid UTF-8; save the file as UTF-8")
        if re.search("[\u2018\u2019\u201c\u201d]", text):
            raise self.error('has curly quotes; use straight ones (")')
        if "${" in text:
            raise self.error("has a `${` with no `}`; write `$${...}` for the characters")
        if re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", text):  # as a key, it would be one anyone can guess
            raise self.error("write ${NAME} for a variable, with the braces")
        return _PLACEHOLDER.sub(self._expand, text).strip()

    def _expand(self, placeholder: re.Match[str]) -> str:
        if int(placeholder[1]) >= len(self.variables):
            raise self.error("has a private-use character")
        written = self.variables[int(placeholder[1])]
        if written.startswith("$$"):
            return written[1:]
        name, has_default, default = written[2:-1].partition(":-")
        if not (value := os.environ.get(name)) and not has_default:
            raise self.error(f"the environment variable {name} is empty or not set")
        return value or default


def parse(file: str, data: bytes) -> Node:
    variables: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        variables.append(found[0])
        return f"\ue000{len(variables) - 1}\ue001"

    text = _VARIABLE.sub(set_aside, _ODD_SPACE.sub(" ", decode(data)))
    text = re.sub(r"\r*\n|\r", "\n", text)
    # PyYAML refuses a tab anywhere between tokens, but only one in the indentation is ambiguous.
    indentation = r"(?m)^[ \t]+" if text.lstrip().startswith("{") else r"(?m)^[ \t]+(?=#|$)"
    text = re.sub(indentation, "", text)
    text = re.sub(r"(?m)\S.*\t.*", lambda found: found[0].replace("\t", " "), text)
    try:
        documents = [d for d in yaml.compose_all(text, yaml.SafeLoader) if d.tag != _NULL]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(file, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{file}:{line}: has the control character {error.character}") from None
    except (RecursionError, ValueError, OverflowError):
        raise ConfigError(f"{file}: nested too deeply, or has an impossible \\U escape") from None
    if not documents:
        raise ConfigError(f"{file}: is empty; it needs `models`")
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise ConfigError(f"{file}:{line}: a second YAML document starts here; remove the `---`")
    return Node(file, variables, documents[0], documents[0].start_mark.line + 1)


def _syntax_error(file: str, text: str, error: yaml.MarkedYAMLError) -> ConfigError:
    """Without PyYAML's excerpt of the line, which may hold a key."""
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    # A key that starts with * or ! is read as an alias or a tag, and would be quoted as one.
    problem = re.sub(
        r"(alias|tag handle) '.*", r"\1; put quotes round the value", str(error.problem)
    )
    problem = f"not valid YAML: {problem}"
    if line.lstrip(" ").startswith("\t"):
        problem = "is indented with a tab; YAML needs spaces"
    elif re.search(r"\[[0-9a-f]*:[0-9a-f:]+\]", line):
        problem += "; put quotes round an IPv6 address"
    elif error.context_mark and error.context_mark.line != number:
        problem += f" ({error.context}, from line {error.context_mark.line + 1})"
    return ConfigError(f"{file}:{number + 1}: {problem}")
