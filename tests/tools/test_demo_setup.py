import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import machine, models
from spectre.gateway.tools.demo.engine import GIB
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.terminal import ToolError

LLAMA = {
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "hidden_size": 2048,
    "max_position_embeddings": 8192,
}
GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("siblings", "quota", "expected"),
    [
        (["0"], "", ([0], [0])),
        (["0", "1", "2"], "max 100000", ([0, 1], [2])),
        (["0-1", "0-1"], "", ([0], [1])),
        (["0,4", "1,5", "2,6", "3,7"] * 2, "", ([0, 1], [2, 3])),
        (["0-1", "0-1", "2-3", "2-3"], "", ([0], [2])),
        (list("01234567"), "400000 100000", ([0, 1], [2, 3])),
    ],
)
def test_the_halves_share_no_physical_core(tmp_path, monkeypatch, siblings, quota, expected):
    write(tmp_path, {f"cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)})
    write(tmp_path, {"cpu.max": quota})
    monkeypatch.setattr(machine, "CPUS", tmp_path)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(len(siblings))))
    assert machine.split_cores() == expected


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\n"},
        {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"},
    ],
)
def test_a_containers_memory_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch, files):
    write(tmp_path, files)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    assert machine.free_memory() == 4000


def test_memory_follows_the_type_and_context_follows_the_model():
    llama = models.Model("a", Path(), LLAMA, 1000)
    gpt2 = models.Model("b", Path(), GPT2, 1000)
    assert llama.memory("bfloat16", 1) == 1000 + 196_608
    assert llama.memory("float32", 1) == 2 * (1000 + 196_608)
    assert gpt2.memory("bfloat16", 1) == 500 + 36_864
    assert (llama.context, gpt2.context) == (4096, 1024)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": ""}, "config.json: No such file"),
        ({"config.json": "{", "model.safetensors": ""}, "cannot read"),
        ({"config.json": "{}", "model.gguf": ""}, "holds no weights"),
    ],
)
def test_a_folder_that_is_no_model(tmp_path, files, message):
    write(tmp_path, files)
    with pytest.raises(ToolError, match=message):
        models.find(str(tmp_path))


def test_a_mistyped_path_is_not_looked_up_on_the_hub():
    with pytest.raises(ToolError, match=r"^\./absent is not a folder"):
        models.find("./absent")


def test_only_missing_shards_are_fetched_and_a_whole_model_needs_no_network(tmp_path, monkeypatch):
    import huggingface_hub as hub

    snapshot = tmp_path / "models--org--name/snapshots/abc"
    index = json.dumps({"weight_map": {"x": "one", "y": "two", "z": "two"}})
    write(tmp_path, {"models--org--name/refs/main": "abc"})
    write(snapshot, {"config.json": "{}", "tokenizer.json": "", "one": "123"})
    write(snapshot, {"model.safetensors.index.json": index})
    calls = []

    def fetch(name, file, revision):
        calls.append((file, revision))
        write(snapshot, {file: "12345"})

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: calls.append("small") or snapshot)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda url: type("Meta", (), {"size": 5}))
    monkeypatch.setattr(hub, "hf_hub_download", fetch)

    model = models.find("org/name")
    assert (model.stored_bytes, calls) == (8, ["small"])
    models.download(model)
    again = models.find("org/name")
    assert (again.folder, again.stored_bytes, again.missing) == (snapshot, 8, ())
    assert calls == ["small", ("two", "abc")]


def test_on_a_gpu_the_engines_start_in_turn_and_share_its_memory():
    sizes = {"target": 14 * GIB, "drafter": 2 * GIB}
    found = {
        role: models.Model(role, Path(role), LLAMA | {"num_hidden_layers": 0}, size)
        for role, size in sizes.items()
    }
    launch = Launch(found, None, "auto", 8000, [0], [1], gpu_memory=19 * GIB)

    assert launch.engine_order() == [["drafter"], ["target"]]
    drafter, target = (" ".join(launch.command(role)) for role in ("drafter", "target"))
    assert "--mem-fraction-static 0.180" in drafter and "--mem-fraction-static 0.900" in target
    assert "--device" not in target and "--dtype" not in target
    with pytest.raises(ToolError, match=r"20\.0 GiB of GPU memory, and 19\.0"):
        launch.check_memory()


@pytest.mark.parametrize(("gpu_memory", "raised"), [(None, True), (80 * GIB, False)])
def test_only_a_cpu_engine_gets_more_time_for_a_prefill(gpu_memory, raised):
    found = {role: models.Model(role, Path(role), LLAMA, GIB) for role in ("target", "drafter")}
    launch = Launch(found, None, "auto", 8000, [0], [1], gpu_memory=gpu_memory)
    for role in found:
        assert ("--watchdog-timeout 3600" in " ".join(launch.command(role))) == raised


def programs(folder, monkeypatch, **scripts):
    """A path on which there are only these shell scripts."""
    for name, script in scripts.items():
        write(folder, {f"bin/{name}": f"#!/bin/sh\n{script}\n"})
        (folder / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder / "bin"))
    monkeypatch.setattr(machine, "CUDA_HOME", str(folder / "absent"))
    for name in ("CUDA_HOME", "CUDA_PATH", "LIBRARY_PATH", "SPECTRE_CPU"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_gpu_engine_gets_nvccs_own_toolkit_and_kernels_for_its_type(tmp_path, monkeypatch, dtype):
    programs(tmp_path, monkeypatch, nvcc="echo '#$ TOP=/opt/toolkit/bin/..' >&2")
    monkeypatch.setattr("spectre.gateway.tools.demo.launch.Server", lambda *given: given[::2])
    found = {role: models.Model(role, Path(role), LLAMA, GIB) for role in ("target", "drafter")}
    launch = Launch(found, dtype, "auto", 8000, [0], [1], gpu_memory=80 * GIB)

    command, env = launch.start_engine("target", tmp_path)
    assert (env["CUDA_HOME"], env["LIBRARY_PATH"]) == ("/opt/toolkit", "/opt/toolkit/lib")
    assert "SPECTRE_CPU" not in env and "OMP_NUM_THREADS" not in env
    assert ("--attention-backend triton" in " ".join(command)) == (dtype == "float32")
    assert ("SGLANG_FORCE_FUSED_OP_BACKEND" in env) == (dtype == "float32")


def test_a_gpu_without_nvcc_is_refused_before_any_download(tmp_path, monkeypatch, capsys):
    programs(tmp_path, monkeypatch)
    monkeypatch.setattr(machine, "free_gpu_memory", lambda _: 80 * GIB)
    monkeypatch.setattr(machine, "free_memory", lambda: 80 * GIB)
    monkeypatch.setattr(machine, "check_port", lambda *_: None)
    monkeypatch.setattr(models, "find", lambda name: models.Model(name, Path(), LLAMA, GIB))
    monkeypatch.setattr(models, "download", lambda _: pytest.fail("it downloads"))
    assert demo.main([]) == 1
    assert "Install the CUDA toolkit" in capsys.readouterr().err


def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, capsys):
    failing = "echo 'RuntimeError: The NVIDIA driver is too old' >&2; exit 1"
    programs(tmp_path, monkeypatch, **{"nvidia-smi": "", "python": failing})
    monkeypatch.setattr(machine, "PYTHON", ["python"])
    assert machine.free_gpu_memory() is None
    assert "run on the CPU. RuntimeError: The NVIDIA driver" in capsys.readouterr().err


def test_a_local_drafter_is_the_algorithm_and_the_plugin_goes_on_top(tmp_path, monkeypatch):
    monkeypatch.setattr("spectre.gateway.tools.demo.launch.Server", lambda *given: given)
    found = {role: models.Model(role, Path(role), LLAMA, GIB) for role in ("target", "drafter")}
    local = models.Model("local", Path("small"), GPT2, GIB)
    launch = Launch(found, None, "auto", 8000, [0], [1], None, local_drafter=local)

    command, _, env, _ = launch.start_engine("target", tmp_path)
    words = " ".join(command)
    assert "STANDALONE --speculative-draft-model-path small" in words and "SPECTRE" not in words
    assert "--context-length 1024" in words and env["SPECTRE_TARGET"] == "1"
    command, _, env, _ = launch.start_engine("drafter", tmp_path)
    assert "STANDALONE" not in command and env["SPECTRE_TARGET"] == "0"
    command, _, env, _ = replace(launch, target_flags=()).start_engine("target", tmp_path)
    assert "STANDALONE" in command and env["SPECTRE_TARGET"] == "0"


def test_a_local_drafter_with_another_vocabulary_is_refused_before_any_download(
    monkeypatch, capsys
):
    def find(name):
        return models.Model(name, Path(), LLAMA | {"vocab_size": len(name)}, GIB)

    monkeypatch.setattr(machine, "check_port", lambda *_: None)
    monkeypatch.setattr(models, "find", find)
    monkeypatch.setattr(models, "download", lambda _: pytest.fail("it downloads"))
    assert demo.main(["--target", "big", "--local-drafter", "small"]) == 1
    assert "small has 5 tokens, and big has 3" in capsys.readouterr().err
