"""This machine: its GPU, if it has one, and its versions."""

import os
import platform
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

from spectre.gateway.tools.demo import machine, vllm
from spectre.gateway.tools.terminal import ToolError

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("sglang", "sglang-kernel", "flashinfer-python", "torch", "triton", "transformers")
REVISION_FILE = "REVISION"  # in a bundle, which has no Git folder

gpu_memory = cache(machine.free_gpu_memory)


def on_gpu() -> bool:
    return gpu_memory() is not None


def has_sglang_kernels() -> bool:
    """False in a bundle, which has stand-ins for them."""
    return _version("sglang-kernel") is not None


@cache
def why_no_vllm() -> str | None:
    """None if there is a vLLM with the plugin."""
    try:
        vllm.require_plugin(vllm.find_program())
    except ToolError as error:
        return str(error)
    return None


def hardware() -> str:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if "name" in line)
    processor = next(names, platform.machine()).rpartition(": ")[2]
    cpu = f"{len(os.sched_getaffinity(0))} cores of {processor}"
    if not on_gpu():
        return f"no GPU; {cpu}"
    query = "--query-gpu=name,memory.total,power.limit,driver_version"
    cards = _output("nvidia-smi", query, "--format=csv,noheader").splitlines()
    return f"{' and '.join(dict.fromkeys(cards))} (name, memory, power, driver); {cpu}"


def versions() -> str:
    packages = [f"{name} {_version(name) or 'absent'}" for name in PACKAGES]
    return ", ".join([f"SPECTRE {revision()}", f"Python {platform.python_version()}", *packages])


def revision() -> str:
    if (ROOT / REVISION_FILE).exists():
        return (ROOT / REVISION_FILE).read_text()
    return _output("git", "-C", str(ROOT), "describe", "--always", "--dirty") or "unknown"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
