"""Finds the names of SGLang that a plugin uses, by reading the plugin's source, and checks them.

So there is no list to keep in step with the code. A use is one of these:
- the first argument of `around` or `after`, which has to be a constant of that module;
- a name imported from SGLang, and an attribute of it;
- an attribute of one of SGLang's objects, whose class follows from the variable's name.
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

_PARTS = "managers.scheduler_components"
# The class in `sglang.srt` of each variable or attribute with this name, in both plugins.
CLASSES = {
    "batch": "managers.schedule_batch:ScheduleBatch",
    "ipc_channels": f"{_PARTS}.ipc_channels:SchedulerIpcChannels",
    "kv": "managers.schedule_batch:ReqKvInfo",
    "manager": "managers.tokenizer_manager:TokenizerManager",
    "model_config": "configs.model_config:ModelConfig",
    "ngram_embedding_manager": (
        "model_executor.model_runner_components.ngram_embedding_manager:NgramEmbeddingManager"
    ),
    "output": "layers.logits_processor:LogitsProcessorOutput",
    "req": "managers.schedule_batch:Req",
    "req_to_token_pool": "mem_cache.memory_pool:HybridReqToTokenPool",
    "result": "managers.utils:GenerationBatchResult",
    "runner": "model_executor.model_runner:ModelRunner",
    "running_batch": "managers.schedule_batch:ScheduleBatch",
    "sampling_params": "sampling.sampling_params:SamplingParams",
    "scheduler": "managers.scheduler:Scheduler",
    "send_to_tokenizer": f"{_PARTS}.output_sender:SenderWrapper",
}


class Use(NamedTuple):
    owner: str  # a module, or `module:name`
    name: str
    on_instance: bool = False

    def __str__(self) -> str:
        return f"{self.owner}{'.' if ':' in self.owner else ':'}{self.name}"


def missing(package: str, classes: Mapping[str, str]) -> list[str]:
    """What the package uses and the installed SGLang lacks."""
    return sorted(str(use) for use in uses(package, classes) if not _exists(use))


def uses(package: str, classes: Mapping[str, str]) -> set[Use]:
    return {use for name, tree in sources(package) for use in _uses_in(name, tree, classes)}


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


def _uses_in(module: str, tree: ast.Module, classes: Mapping[str, str]) -> Iterator[Use]:
    imported = {
        alias.asname or alias.name: Use(node.module, alias.name)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module and not node.level
        for alias in node.names
        if node.module.partition(".")[0] == "sglang"
    }
    yield from imported.values()
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="around" | "after"), args=[hook, _]):
                name = getattr(importlib.import_module(module), ast.unparse(hook))
                owner, _, path = name.partition(":")
                yield Use(f"sglang.srt.{owner}", path)
            case ast.Attribute(value=ast.Name(id=name)) if name in imported:
                yield Use(imported[name].owner, f"{imported[name].name}.{node.attr}")
            case ast.Attribute() if owner := classes.get(variable_of(node)):
                yield Use(f"sglang.srt.{owner}", node.attr, on_instance=True)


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
