"""How the demo finds and starts vLLM, with scripts in its place."""

import json
import sys
from pathlib import Path

import pytest

from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import launch, machine, models, sglang, vllm
from spectre.gateway.tools.demo.engine import GIB
from spectre.gateway.tools.terminal import ToolError

CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
KV_BYTES = 8192 * 2 * 2 * 64 * 2


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a `vllm` in a folder. Only `path` is on PATH, and `prefix` is our environment."""
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))

    def install(folder="path", python=sys.executable):
        (program := tmp_path / folder / "vllm").parent.mkdir(parents=True)
        program.write_text(f"#!{python}\n")
        program.chmod(0o755)
        return program

    return install


@pytest.fixture
def prepare(monkeypatch):
    """Gives the demo's plan for these flags, with that much GPU memory."""
    monkeypatch.setattr(machine, "check_port", lambda *_: None)
    monkeypatch.setattr(machine, "free_memory", lambda: 80 * GIB)
    monkeypatch.setattr(models, "find", lambda name: models.Model(name, Path(name), CONFIG, GIB))
    monkeypatch.setattr(launch, "Server", lambda command, log, env, _: (command, env))

    def prepare(*words, gpu=None):
        monkeypatch.setattr(machine, "free_gpu_memory", lambda _: gpu)
        return demo._prepare(demo._arguments(list(words)))

    return prepare


def after(command, flag):
    return command[command.index(flag) + 1]


def test_it_is_taken_from_the_path_and_else_from_make_vllm(install):
    with pytest.raises(ToolError, match=r"no vllm on PATH.*make vllm"):
        vllm.find_program()
    for folder in ("prefix/vllm/bin", "path"):
        assert install(folder) == vllm.find_program()


def test_only_a_drafter_on_a_gpu_does_without_the_plugin(install, prepare, monkeypatch):
    install(python=f"{sys.executable} -IS")  # which sees no installed package
    monkeypatch.setattr(sglang, "require", lambda: None)
    monkeypatch.setattr(machine, "cuda_toolkit", dict)
    for flag, gpu in (("--target-engine", 80 * GIB), ("--drafter-engine", None)):
        with pytest.raises(ToolError, match="does not have SPECTRE's plugin"):
            prepare(flag, "vllm", gpu=gpu)
    prepare("--drafter-engine", "vllm", gpu=80 * GIB)


def test_a_vllm_whose_python_is_gone(install):
    with pytest.raises(ToolError, match="cannot start: /absent/python: No such file"):
        vllm.require_plugin(install(python="/absent/python"))


@pytest.mark.parametrize("gpu", [None, 80 * GIB])
def test_both_roles_need_neither_sglang_nor_nvcc(install, prepare, monkeypatch, tmp_path, gpu):
    program = install()
    monkeypatch.setattr(sglang, "require", lambda: pytest.fail("it needs SGLang"))
    monkeypatch.setattr(machine, "cuda_toolkit", lambda: pytest.fail("it needs nvcc"))
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    engines = "--target-engine", "vllm", "--drafter-engine", "vllm"
    plan = prepare(*engines, "--local-drafter", "small", gpu=gpu)
    assert (plan.mode, plan.interpreted) == (("auto", False) if gpu else ("ordinary", True))

    command, env = plan.start_engine("target", tmp_path)
    assert command[:2] == [str(program), "serve"] and after(command, "--host") == "127.0.0.1"
    assert json.loads(after(command, "--speculative-config"))["model"] == "small"
    assert int(after(command, "--kv-cache-memory-bytes")) == 2 * KV_BYTES
    assert ("--gpu-memory-utilization" in command, "SPECTRE_CPU" in env) == (bool(gpu), not gpu)
    assert (env["SPECTRE_TARGET"], env["VLLM_NO_USAGE_STATS"]) == ("1", "1")
    assert env["VLLM_PLUGINS"] == "other,spectre,spectre_cpu"

    command, env = plan.start_engine("drafter", tmp_path)
    assert after(command, "--scheduling-policy") == "priority" and env["SPECTRE_TARGET"] == "0"
    assert int(after(command, "--kv-cache-memory-bytes")) == KV_BYTES
    assert env.get("VLLM_USE_V2_MODEL_RUNNER") == (None if gpu else "0")
