"""Finds the names of an engine that a plugin uses, by reading its source, and checks them.

So there is no list to keep in step with the code. A use is one of these:
- the first argument of `around` or `after`, which has to be a constant of that module;
- a name imported from the engine, and an attribute of it;
- an attribute of one of the engine's objects, whose class follows from the variable's name.
"""

import ast
import dis
import functools
import importlib
import inspect
import itertools
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import resources
from types import CodeType
from typing import NamedTuple


class Use(NamedTuple):
    owner: str  # a module, or `module:name`
    name: str
    on_instance: bool = False

    def __str__(self) -> str:
        return f"{self.owner}{'.' if ':' in self.owner else ':'}{self.name}"


def missing(package: str, classes: Mapping[str, str], root: str) -> list[str]:
    """What the package uses and the engine lacks. Hooks and `classes` are named from `root` on."""
    uses = {use for name, tree in sources(package) for use in _uses_in(name, tree, classes, root)}
    return sorted(str(use) for use in uses if not _exists(use))


def sources(package: str) -> Iterator[tuple[str, ast.Module]]:
    """Each module's name and syntax tree. None is imported, which a missing name would prevent."""
    for file in resources.files(package).iterdir():
        if file.name.endswith(".py"):
            yield f"{package}.{file.name.removesuffix('.py')}", ast.parse(file.read_bytes())


def variable_of(attribute: ast.Attribute) -> str:
    """`scheduler` for both `scheduler.x` and `self._scheduler.x`."""
    match attribute.value:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.lstrip("_")
    return ""


def _uses_in(module: str, tree: ast.Module, classes: Mapping[str, str], root: str) -> Iterator[Use]:
    imported = {
        alias.asname or alias.name: Use(node.module, alias.name)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module and not node.level
        for alias in node.names
        if node.module.partition(".")[0] == root.partition(".")[0]
    }
    yield from imported.values()
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="around" | "after"), args=[hook, _]):
                name = getattr(importlib.import_module(module), ast.unparse(hook))
                owner, _, path = name.partition(":")
                yield Use(f"{root}.{owner}", path)
            case ast.Attribute(value=ast.Name(id=name)) if name in imported:
                yield Use(imported[name].owner, f"{imported[name].name}.{node.attr}")
            case ast.Attribute() if owner := classes.get(variable_of(node)):
                yield Use(f"{root}.{owner}", node.attr, on_instance=True)


def _exists(use: Use) -> bool:
    try:
        if use.on_instance:
            owner = pkgutil.resolve_name(use.owner)
            return hasattr(owner, use.name) or _has_field(owner, use.name)
        first, *rest = use.name.split(".")
        functools.reduce(getattr, [first, *rest], __import__(use.owner, fromlist=[first]))
    except (ImportError, AttributeError):
        return False
    return True


def _has_field(owner: type, name: str) -> bool:
    """Whether the class declares the attribute, or one of its methods assigns it."""
    for base in owner.__mro__:
        if name in vars(base).get("__annotations__", ()):
            return True
        methods = (inspect.unwrap(each) for each in vars(base).values() if inspect.isfunction(each))
        if any(_assigns(method.__code__, name) for method in methods):
            return True
    return False


def _assigns(code: CodeType, name: str) -> bool:
    if name not in code.co_names:
        return False
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return any(
        (step.opname, step.argval) == ("STORE_ATTR", name) and before.opname != "SWAP"  # not `+=`
        for before, step in itertools.pairwise(steps)
    )
