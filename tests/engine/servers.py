"""Real SGLang servers and gateways, as child processes."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.servers import free_port
from tests.engine.forked import CPU_ENVIRONMENT, Forked
from tests.engine.patience import Patience

NO_FORK_VARIABLE = "SPECTRE_TEST_NO_FORK"  # start engines as a user would: slower
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
PLUGIN = ("--speculative-algorithm", "SPECTRE")
AS_A_TAIL = ("--enable-priority-scheduling", "--disable-priority-preemption")


@functools.cache
def gpus():
    import torch

    return 0 if os.environ.get("SPECTRE_CPU") == "1" else torch.cuda.device_count()


@functools.cache
def snapshot(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def need(found, program):
    """Skips the test if it is not there, except in CI."""
    if not found:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"there is no {program}: docs/development.md says how `make test` installs it")
    return found


def two_cores():
    """Where SGLang puts two ranks or replicas on a CPU."""
    cores = sorted(os.sched_getaffinity(0))
    return {"SGLANG_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[-1]}"}


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


class Server:
    """Starts at once; `wait` until it is ready. Use it as a context manager."""

    ready_path = "/ready"

    def __init__(self, command, port, log, env=None):
        self.url, self.port, self.log = f"http://127.0.0.1:{port}", port, Path(log)
        self._command = [str(word) for word in command]
        self._env = {**os.environ, **(env or {})}
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = self._spawn(log)
        return self

    def _spawn(self, log):
        return subprocess.Popen(
            self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
        )

    def wait(self):
        def ready():
            assert self.process.poll() is None, f"it exited:\n{self.output()[-4000:]}"
            with contextlib.suppress(OSError):
                return self.get(self.ready_path) is not None

        until(ready, f"{self.url} to start", 500)
        return self

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def post(self, path, body, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as response:
            text = response.read().decode()
            return json.loads(text) if "json" in response.headers.get_content_type() else text

    def post_all(self, path, bodies):
        with ThreadPoolExecutor(64) as pool:
            return list(pool.map(lambda body: self.post(path, body), bodies))

    def metric(self, name, path="/metrics", **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get(path))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def output(self):
        return self.log.read_text(errors="replace")

    def signal(self, number):
        """To the server and all its children."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        self.signal(signal.SIGKILL)
        if self.process.poll() is None:  # it may not have its own group yet
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Engine(Server):
    """SGLang in float32, unless the flags say otherwise: a later flag wins."""

    def __init__(self, model, *flags, log, env=None):
        port, env = free_port(), env or {}
        path = model if Path(model).is_dir() else snapshot(model)
        if gpus():  # of SGLang's GPU attention back ends, only Triton's takes float32
            device = [] if "--dtype" in flags else ["--attention-backend", "triton"]
            if "SPECTRE" not in flags:  # under overlap, stock penalties lag one token behind
                device.append("--disable-overlap-schedule")
        else:
            device, env = ["--device", "cpu", "--context-length", 2048], CPU_ENVIRONMENT | env
        if "SPECTRE" in flags:
            self.patience = Patience(Path(log).with_suffix(".patience"))
            env = env | self.patience.environment(os.environ | env)
        command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", path]
        command += ["--port", port, "--dtype", "float32", "--served-model-name", "model"]
        command += ["--max-total-tokens", 8192, *device, *flags]  # engines share the device
        super().__init__(command, port, log, env)

    def _spawn(self, log):
        if gpus() or os.environ.get(NO_FORK_VARIABLE):
            return super()._spawn(log)
        return Forked(self._command, self._env, self.log)

    def settings(self):
        return json.loads(self.get("/server_info"))


class Gateway(Server):
    """`spectre serve` with the models `target` and `drafter`; `settings` go to the target's."""

    ready_path = "/spectre/ready"

    def __init__(self, target_url, drafter_url, *, log, env=None, script=None, **settings):
        port, config = free_port(), Path(log).with_suffix(".yaml")
        self.config = config
        models = {
            "target": {"urls": [target_url], "drafters": ["drafter"], **settings},
            # The tail also gives the reference answers, which a budget would take for its users'.
            "drafter": {"urls": [drafter_url], "max_slowdown": "100%"},
        }
        config.write_text(
            yaml.safe_dump({"listen": f"127.0.0.1:{port}", "models": models}, sort_keys=False)
        )
        program = ["-P", Path(__file__).with_name(script)] if script else ["-m", "spectre.gateway"]
        command = [sys.executable, *program, "serve", "--config", config]
        super().__init__(command, port, log, env)

    def speculation(self):
        status = json.loads(self.get("/spectre/status"))
        return status["models"]["target"]["replicas"][0]["speculation"]

    def wait_for_drafts(self):
        until(lambda: self.wait().speculation()["drafting"], "the link and the drafter")
        return self

    def settled(self):
        """Waits until it has counted all of earlier requests: the link may lag their answers."""
        until(lambda: not self.speculation()["sequences"], "earlier requests to close")
        return self

    def metric(self, name, **labels):
        return super().metric(name, "/spectre/metrics", **labels)

    def accepted(self):
        return self.metric("spectre_draft_tokens_accepted_total")
