"""The scripted backend and each proxy, as child processes on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness import checkouts
from benchmarks.harness.servers import ROOT, LocalServer, free_port
from benchmarks.proxy.backend import MODEL, chat
from spectre.gateway.server.command import allow_more_files
from spectre.gateway.tools.demo.servers import GATEWAY

PEERS = ROOT / ".venv-peers"
CHAT = "/v1/chat/completions"
KEY = (
    f"sk-{secrets.token_hex(32)}"  # LiteLLM will not run without one, so the gateway checks it too
)
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
_LITELLM_DOWNLOADS = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS"),
    "POLICY_TEMPLATES",
)


def raw_request(body: bytes) -> bytes:
    headers = {"Host": "127.0.0.1", **HEADERS, "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {CHAT} HTTP/1.1\r\n{lines}\r\n".encode() + body


def program(name: str, path: str | None = None) -> str:
    """A system program, or with `path` one that install.sh put into a virtualenv."""
    found = shutil.which(name, path=path or f"{os.environ['PATH']}:/usr/sbin")
    if not found:
        fix = "run benchmarks/proxy/install.sh" if path else "install it from the system's packages"
        raise SystemExit(f"{path or name} is missing: {fix}")
    return found


def cpu_seconds(pid: int) -> float:
    """Of all its threads, and exact where `times` counts ticks."""
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock_getcpuclockid


class Server(LocalServer):
    def __init__(self, command, port, log, core=None, env=None) -> None:
        tied = (program("setpriv"), "--pdeathsig", "KILL")  # ends with us, however we end
        super().__init__([*tied, *command], port, log, env, None if core is None else [core])

    def probe(self) -> None:
        self.fetch(CHAT, chat(1, stream=False))

    def fetch(self, path: str, body: bytes | None = None) -> Any:
        request = urllib.request.Request(self.url + path, body, HEADERS)
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)  # each server is one process

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self.family()) / 1e6


class Gateway(Server):
    """The model has a drafter, so requests are tagged. The backend has no link to offer."""

    def __init__(
        self,
        folder: Path,
        backends: Sequence[Server],
        core: int | None = None,
        checkout: Path = ROOT,
    ) -> None:
        self.port = free_port()
        self.file = folder / f"spectre-{self.port}.yaml"
        self.configure(backends)
        log = self.file.with_suffix(".log")
        command = [*GATEWAY, "serve", "--config", self.file]
        super().__init__(command, self.port, log, core, checkouts.environment(folder, checkout))

    def configure(self, backends: Sequence[Server], **settings: object) -> None:
        urls = [backend.url for backend in backends]
        models = {MODEL: {"urls": urls, "drafters": "tail", **settings}, "tail": {"urls": urls[0]}}
        draft = self.file.with_suffix(".new")
        draft.write_text(json.dumps({"listen": self.port, "client_keys": KEY, "models": models}))
        draft.replace(self.file)

    def status(self) -> Any:
        return self.fetch("/spectre/status")


def backend(folder: Path, core: int | None = None) -> Server:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.proxy.backend", port]
    return Server(command, port, folder / f"backend-{port}.log", core)


def nginx(folder: Path, upstream: Server, core: int) -> Server:
    port, config = free_port(), folder / "nginx.conf"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config.write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid;
        events {{ worker_connections 16384; }}
        http {{
            access_log off; keepalive_requests 1000000000;
            {" ".join(f"{kind}_temp_path {folder};" for kind in kinds)}
            upstream engine {{
                server 127.0.0.1:{upstream.port}; keepalive 512; keepalive_requests 1000000000;
            }}
            server {{
                listen 127.0.0.1:{port} backlog=4096;
                location / {{
                    proxy_pass http://engine; proxy_http_version 1.1;
                    proxy_set_header Connection ""; proxy_buffering off;
                    proxy_buffer_size 64k; proxy_buffers 4 64k;
                }}
            }}
        }}""")
    command = [program("nginx"), "-e", "stderr", "-c", config]
    return Server(command, port, folder / "nginx.log", core)


def router_command(port: int, urls: Sequence[str]) -> list[object]:
    return [
        *(program("python", f"{PEERS}/sglang-router/bin"), "-m", "sglang_router.launch_router"),
        *("--host", "127.0.0.1", "--port", port, "--worker-urls", *urls),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--policy", "round_robin", "--log-level", "error"),
    ]


def router(folder: Path, upstream: Server, core: int) -> Server:
    port = free_port()
    command = router_command(port, [upstream.url])
    return Server(command, port, folder / "router.log", core, {"HF_HUB_OFFLINE": "1"})


def litellm(folder: Path, upstream: Server, core: int) -> Server:
    """As its guide to production has it: no logging, no database, one worker for each core."""
    port, config = free_port(), folder / "litellm.yaml"
    params = {"model": f"openai/{MODEL}", "api_base": f"{upstream.url}/v1", "api_key": "none"}
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": params}]}))
    command = [program("litellm", f"{PEERS}/litellm/bin"), "--config", config]
    command += ["--host", "127.0.0.1", "--port", str(port), "--telemetry", "False"]
    env = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "HF_HUB_OFFLINE": "1"}
    env["LITELLM_MASTER_KEY"] = KEY
    # Otherwise it downloads these at start.
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    return Server(command, port, folder / "litellm.log", core, env)


@contextlib.contextmanager
def workspace() -> Iterator[tuple[Path, contextlib.ExitStack]]:
    """A folder for configs and logs, and a stack for the servers, which end before it goes."""
    allow_more_files()  # the servers inherit the limit
    with TemporaryDirectory(prefix="spectre-bench-") as folder, contextlib.ExitStack() as stack:
        yield Path(folder), stack


def take_cores() -> tuple[int, int]:
    """One core for this process, its load and the backend; another for the proxy alone."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("this benchmark needs two cores")
    os.sched_setaffinity(0, cores[:1])
    return cores[0], cores[-1]
