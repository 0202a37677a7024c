"""The plugins' start-up checks cover what they use of their engines."""

import ast
import importlib
import pkgutil
from unittest.mock import patch

import pytest

from spectre.engine_patches import usage

PLUGINS = "sglang_plugin", "sglang_tail"


def hooks_of(plugin):
    return importlib.import_module(f"spectre.engine_patches.{plugin}.hooks")


def refusal(plugin, caplog):
    """The target's plugin stops the engine. The drafter plugin stays off, and patches nothing."""
    hooks = hooks_of(plugin)
    if plugin == "sglang_plugin":
        with pytest.raises(RuntimeError) as error:
            hooks.check()
        return str(error.value)
    with patch.object(hooks, "around") as around, patch.object(hooks, "after") as after:
        hooks.install()
    assert not (around.called or after.called)
    return caplog.text


@pytest.mark.parametrize("plugin", PLUGINS)
def test_instance_attributes_are_checked(monkeypatch, caplog, plugin):
    """Each is taken away by removing the method that assigns it."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    monkeypatch.setattr(Scheduler, "init_request_dispatcher", lambda _: None)
    monkeypatch.setattr(Scheduler, "init_ipc_channels", lambda *_: None)
    monkeypatch.setattr(TokenizerManager, "init_request_dispatcher", lambda _: None)
    monkeypatch.setattr(TokenizerManager, "init_running_status", lambda _: None)
    said = refusal(plugin, caplog)
    assert "Scheduler._request_dispatcher" in said
    assert "Scheduler.ipc_channels" in said
    assert "TokenizerManager._result_dispatcher" in said
    assert ("TokenizerManager.rid_to_state" in said) == (plugin == "sglang_plugin")


@pytest.mark.parametrize("plugin", PLUGINS)
def test_every_wrapped_method_is_checked(monkeypatch, caplog, plugin):
    modules = [hooks_of(plugin)]
    if plugin == "sglang_plugin":
        modules.append(
            importlib.import_module("spectre.engine_patches.sglang_plugin.forward_hooks")
        )
    names = {
        value
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and name[0] != "_" and isinstance(value, str) and ":" in value
    }
    gone = []
    for name in names:
        module, _, path = name.partition(":")
        owner_path, _, method = path.rpartition(".")
        owner = pkgutil.resolve_name(f"sglang.srt.{module}:{owner_path}")
        monkeypatch.delattr(owner, method)
        if not hasattr(owner, method):  # or it inherits one
            gone.append(name)
    said = refusal(plugin, caplog)
    assert len(gone) > 8
    assert [name for name in gone if name not in said] == []


@pytest.mark.parametrize("plugin", [*PLUGINS, "vllm_plugin", "vllm_plugin.worker"])
def test_no_object_of_an_engine_goes_by_a_name_that_the_check_does_not_know(plugin):
    """Such objects are annotated `Any`, and only theirs are private attributes of another's."""
    hooks = hooks_of(plugin)
    # Ours, those of vLLM's web framework, and a class that is checked as an import.
    ours = {"self", "message", "options", "app", "state", "RejectionSampler"}
    for module, tree in usage.sources(hooks.__package__):
        untyped = {
            node.arg
            for node in ast.walk(tree)
            if isinstance(node, ast.arg)
            and node.annotation
            and ast.unparse(node.annotation) == "Any"
        }
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                variable = usage.variable_of(node)
                private = node.attr.startswith("_") and not node.attr.startswith("__")
                inherited = ast.unparse(node.value) == "super()"
                if (private and not inherited) or variable in untyped:
                    assert variable in ours | hooks.CLASSES.keys(), (module, ast.unparse(node))
