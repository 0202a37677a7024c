"""Real SGLang and vLLM servers and gateways, as child processes."""

import functools
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.servers import ROOT, LocalServer, free_port, until
from spectre.engine_patches.protocol import TARGET_VARIABLE
from spectre.gateway.tools.demo import vllm
from spectre.gateway.tools.demo.servers import GATEWAY, PYTHON, serve_command
from spectre.gateway.tools.demo.sglang import PLUGIN_FLAGS, TAIL_FLAGS
from tests.engine.forked import CPU_ENVIRONMENT, Forked
from tests.engine.patience import Patience

NO_FORK_VARIABLE = "SPECTRE_TEST_NO_FORK"  # start engines as a user would: slower
VLLM_VARIABLE = "SPECTRE_TEST_VLLM"  # names another `vllm` than that of `make vllm`
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
PLUGIN = PLUGIN_FLAGS
STACKED = {TARGET_VARIABLE: "1"}
AS_A_TAIL = TAIL_FLAGS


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


class Server(LocalServer):
    """With what only tests ask of a server."""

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


class Engine(Server):
    """SGLang in float32, unless the flags say otherwise: a later flag wins."""

    kind = "sglang"

    def __init__(self, model, *flags, log, env=None):
        port, env = free_port(), env or {}
        path = model if Path(model).is_dir() else snapshot(model)
        has_plugin = "SPECTRE" in flags or env.get(TARGET_VARIABLE) == "1"
        if gpus():  # of SGLang's GPU attention back ends, only Triton's takes float32
            device = [] if "--dtype" in flags else ["--attention-backend", "triton"]
            if not has_plugin:  # under overlap, stock penalties lag one token behind
                device.append("--disable-overlap-schedule")
        else:
            device, env = ["--device", "cpu", "--context-length", 2048], CPU_ENVIRONMENT | env
        if has_plugin:
            self.patience = Patience(Path(log).with_suffix(".patience"))
            env = env | self.patience.environment(os.environ | env)
        command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", path]
        command += ["--port", port, "--dtype", "float32", "--served-model-name", "model"]
        command += ["--max-total-tokens", 8192, *device, *flags]  # engines share the device
        super().__init__(command, port, log, env)

    def _spawn(self, output):
        if gpus() or os.environ.get(NO_FORK_VARIABLE):
            return super()._spawn(output)
        return Forked(self._command, self._env, self.log)

    def settings(self):
        return json.loads(self.get("/server_info"))


def vllm_program():
    found = os.environ.get(VLLM_VARIABLE) or shutil.which("vllm", path=ROOT / ".venv/vllm/bin")
    return Path(need(found, "vLLM"))


class Vllm(Server):
    """vLLM in float32, unless the flags say otherwise: a later flag wins."""

    kind = "vllm"
    ready_path = "/health"

    def __init__(self, model, *flags, log, env=None, plugin=False):
        port = free_port()
        path = model if Path(model).is_dir() else snapshot(model)
        env = vllm.variables_for(vllm_program()) | {"HF_HUB_OFFLINE": "1", **(env or {})}
        env = {TARGET_VARIABLE: str(int(plugin))} | ({} if gpus() else CPU_ENVIRONMENT) | env
        if plugin:
            self.patience = Patience(Path(log).with_suffix(".patience"))
            env |= self.patience.environment(os.environ | env)
        command = [vllm_program(), "serve", path, "--host", "127.0.0.1", "--port", port]
        command += ["--dtype", "float32", "--served-model-name", "model", "--max-model-len", 2048]
        command += ["--kv-cache-memory-bytes", 1 << 29]
        command += vllm.GPU_FLAGS if gpus() else ()
        super().__init__([*command, *flags], port, log, env)


class Gateway(Server):
    """`spectre serve` with the models `target` and `drafter`; `settings` go to the target's."""

    ready_path = "/spectre/ready"

    def __init__(self, target_url, drafter_url, *, log, env=None, script=None, **settings):
        port = free_port()
        self.config = Path(log).with_suffix(".yaml")
        models = {
            "target": {"urls": [target_url], "drafters": ["drafter"], **settings},
            # The tail also gives the reference answers, which a budget would take for its users'.
            "drafter": {"urls": [drafter_url], "max_slowdown": "100%"},
        }
        config = {"listen": f"127.0.0.1:{port}", "models": models}
        program = [*PYTHON, Path(__file__).with_name(script)] if script else GATEWAY
        super().__init__(serve_command(self.config, config, program), port, log, env)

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
