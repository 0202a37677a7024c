"""The base install, outside the checkout, and the import rules between our packages."""

import ast
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import urllib.request
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from benchmarks.harness.servers import until
from tests.tools.demo_process import free_ports

ROOT = Path(__file__).parents[1]
FOLDERS = ("gateway", "compression", "engine_patches")
UV = shutil.which("uv", path=sysconfig.get_path("scripts")) or "uv"
CLEAN_ENV = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run(*command, cwd, check=True):
    done = subprocess.run(command, cwd=cwd, env=CLEAN_ENV, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def shipped_files(root):
    found = (path for folder in FOLDERS for path in (root / folder).rglob("*") if path.is_file())
    return [path.relative_to(root) for path in found if "__pycache__" not in path.parts]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own: a build leaves the checkout alone."""
    copy = tmp_path_factory.mktemp("source")
    for name in [*shipped_files(ROOT), "pyproject.toml", "README.md", "LICENSE", ".gitignore"]:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in ("init", "add .", "commit --no-verify --no-gpg-sign -m source"):
        run(*git, *words.split(), cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the source distribution, so that one is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=source)
    return next(folder.glob("*.whl"))


@pytest.fixture
def engine():
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def fetch(url, body=None):
    try:
        with urllib.request.urlopen(url, body, timeout=10) as response:
            return response.read()
    except OSError:
        return None


def test_the_wheel_holds_every_module_and_data_file_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"spectre/{path}" for path in shipped_files(source)}
    assert "spectre/gateway/tools/bench/prompts.jsonl" in names


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_base_install_proxies_a_request(origin, source, wheel, engine, tmp_path):
    python, spectre = tmp_path / "venv/bin/python", tmp_path / "venv/bin/spectre"
    requirement = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    run(UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(UV, "pip", "install", "--python", python, requirement, cwd=tmp_path)
    listed = run(UV, "pip", "list", "--python", python, "--format", "json", cwd=tmp_path).stdout
    installed = {package["name"] for package in json.loads(listed)}
    assert "spectre-gateway" in installed
    assert not installed & {"torch", "sglang", "transformers", "triton"}

    port = free_ports()
    url, body = f"http://127.0.0.1:{port}", b'{"prompt":  "hello", "unknown": 1}'
    command = [spectre, "serve", "--target", engine, "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, env=CLEAN_ENV) as gateway:
        try:
            until(lambda: fetch(f"{url}/spectre/ready") or gateway.poll() is not None)
            assert fetch(f"{url}/v1/completions", body) == body
        finally:
            gateway.terminate()

    # The echo is no chat server: getting this far took the built-in prompts and every import.
    bench = run(spectre, "bench", "--url", engine, cwd=tmp_path, check=False)
    assert "expected an event stream" in bench.stderr
    demo = run(spectre, "demo", cwd=tmp_path, check=False)
    assert demo.returncode == 1 and "spectre-gateway[sglang]" in demo.stderr


def imports(path):
    """Every name that a file imports, inside functions too, made absolute."""
    package = ".".join(("spectre", *path.parent.parts))
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def under(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


PROTOCOL = "spectre.engine_patches.protocol"
SHARED = [
    f"spectre.engine_patches.{name}" for name in ("draft_protocol", "sglang_support", "target")
]
SHARED.append(PROTOCOL)
BY_ENGINE = "spectre.engine_patches.sglang_plugin", "spectre.engine_patches.verify"
PURE = (  # no I/O, no clock
    *("__future__", "abc", "array", "bisect", "collections", "copy", "dataclasses", "enum"),
    *("functools", "heapq", "itertools", "math", "msgspec", "operator", "statistics", "typing"),
    *("sys.byteorder", "sys.maxunicode", "numpy", "zlib", "codecs"),
)
RULES = {
    "compression": lambda name: under(name, "spectre.compression") or not under(name, "spectre"),
    "engine_patches": lambda name: (
        under(name, "spectre.engine_patches") or not under(name, "spectre")
    ),
    "engine_patches/target": lambda name: not under(name, "sglang", "torch", *BY_ENGINE),
    "gateway": lambda name: under(name, *SHARED) or not under(name, "spectre.engine_patches"),
    "gateway/speculation": lambda name: under(name, "spectre.gateway.speculation", PROTOCOL, *PURE),
}


@pytest.mark.parametrize("folder", RULES)
def test_a_folder_imports_only_what_it_may(folder):
    files = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py")]
    found = [(str(path), name) for path in files for name in imports(path)]
    assert found
    # A bare folder name resolves only in the checkout.
    assert [
        (p, name) for p, name in found if not RULES[folder](name) or under(name, *FOLDERS)
    ] == []


def test_serving_never_imports_the_tools():
    files = [p for p in shipped_files(ROOT) if p.suffix == ".py" and "tools" not in p.parts]
    found = [(str(path), name) for path in files for name in imports(path)]
    assert [(path, name) for path, name in found if under(name, "spectre.gateway.tools")] == []
