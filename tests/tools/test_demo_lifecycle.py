"""The demo's processes, with a stand-in for SGLang and the real gateway."""

import json
import os
import signal
import socket
import urllib.request
from pathlib import Path

import psutil
import pytest

from benchmarks.harness.servers import until
from tests.tools.demo_process import Demo, free_ports

ROOT = Path(__file__).parents[2]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "path/sglang/cli").mkdir(parents=True)
    (tmp_path / "path/sglang/__init__.py").touch()
    (tmp_path / "path/sglang/cli/main.py").write_text("from tests.tools.fake_sglang import main")
    (model := tmp_path / "my model").mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").touch()

    def start(*args, **env):
        env |= {"PYTHONPATH": f"{tmp_path / 'path'}:{ROOT}", "TMPDIR": str(tmp_path)}
        return Demo(tmp_path, "--target", "my model", "--drafter", model, *args, env=env)

    return start


def orphans(folder):
    return [pid for f in folder.glob("*.orphan") if psutil.pid_exists(pid := int(f.read_text()))]


@pytest.mark.parametrize(
    ("number", "code", "fault"),
    [
        (signal.SIGINT, 130, "deaf"),
        (signal.SIGTERM, 143, "slow"),
        (signal.SIGHUP, 129, "slow"),
        (signal.SIGKILL, -9, "slow"),
    ],
)
def test_no_process_outlives_a_signal(start, tmp_path, number, code, fault):
    with start(FAKE_TARGET=fault, FAKE_DRAFTER="slow") as demo:
        until(lambda: len(list(tmp_path.glob("*.stuck"))) == 2)
        assert len(orphans(tmp_path)) == 2
        assert len(demo.descendants()) == 6  # two reapers, two engines and two orphans
        os.killpg(demo.process.pid, number)

        assert demo.wait() == code
        if number == signal.SIGKILL:
            until(lambda: not demo.descendants())
        else:
            assert not list(tmp_path.glob("spectre-demo-*"))
        assert not demo.descendants() and not orphans(tmp_path)
        assert "Traceback" not in demo.output


def test_an_engine_that_fails_shows_the_end_of_its_log(start, tmp_path):
    with start(FAKE_TARGET="crash", FAKE_DRAFTER="slow", CC="no-such-compiler") as demo:
        assert demo.wait() == 1
        assert "the target exited with status 3" in demo.output
        assert "| 99\n  | no kernel for this \\x1b[31mmodel" in demo.output
        assert "| 50\n" not in demo.output
        assert "no C compiler" in demo.output
        assert not demo.descendants() and not orphans(tmp_path)
        assert "\n50\n" in next(tmp_path.glob("spectre-demo-*/target.log")).read_text()


def test_serving_goes_on_without_drafts_or_drafter_and_ends_with_the_target(start, tmp_path):
    with start("--serve") as demo:
        demo.wait_for("Serving the models", 120)
        assert "going on without the drafter" in demo.output
        cores = {role: set(demo.server(role).cpu_affinity()) for role in ("target", "gateway")}
        assert len(os.sched_getaffinity(0)) == 1 or not cores["target"] & cores["gateway"]
        assert demo.server("target").environ()["OMP_NUM_THREADS"] == str(len(cores["target"]))

        demo.server("drafter").kill()
        demo.wait_for("the drafter was killed")
        body = {"model": "target", "messages": [{"content": "hi"}], "max_tokens": 2}
        request = json.dumps(body).encode()
        with urllib.request.urlopen(f"{demo.url}/v1/chat/completions", request) as response:
            assert response.read().endswith(b"[DONE]\n\n")

        demo.server("target").kill()
        assert demo.wait() == 1
        assert "the target was killed" in demo.output
        assert not demo.descendants() and not orphans(tmp_path)


@pytest.mark.parametrize(("offset", "role"), [(0, "gateway"), (2, "drafter")])
def test_a_busy_port_is_refused_before_anything_starts(start, tmp_path, offset, role):
    first = free_ports()
    with socket.create_server(("127.0.0.1", first + offset)), start("--port", str(first)) as demo:
        assert demo.wait() == 1
        assert f"the {role} cannot have port {first + offset}" in demo.output
        assert not list(tmp_path.glob("spectre-demo-*"))


def test_a_model_too_large_is_refused_before_anything_starts(start, tmp_path):
    os.truncate(tmp_path / "my model/model.safetensors", 8 << 40)  # sparse
    with start() as demo:
        assert demo.wait() == 1
        assert "GiB of memory" in demo.output and "smaller --target" in demo.output
        assert not list(tmp_path.glob("spectre-demo-*"))
