"""What this machine has free for the demo: ports, cores, memory and a GPU."""

import math
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

from spectre.gateway.tools.demo.servers import PYTHON
from spectre.gateway.tools.terminal import ToolError, log

HOST = "127.0.0.1"
CGROUP = Path("/sys/fs/cgroup")  # in a container, its own limits
CPUS = Path("/sys/devices/system/cpu")
CUDA_HOME = "/usr/local/cuda"


def check_port(port: int, user: str) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise ToolError(
                f"the {user} cannot have port {port}: {error.strerror}. Pass --port N, with N,"
                " N+1 and N+2 free"
            ) from None


def split_cores() -> tuple[list[int], list[int]]:
    """Half for the target, half for the rest. With a single one, they share it."""
    allowed = sorted(os.sched_getaffinity(0))
    # One thread for each physical core: its siblings share the arithmetic units.
    physical = {
        _read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu): cpu
        for cpu in reversed(allowed)
    }
    cores = sorted(physical.values()) if len(physical) > 1 else allowed
    match _read(CGROUP / "cpu.max").split():
        case [quota, period] if quota.isdecimal():  # threads beyond a quota only throttle
            cores = cores[: max(2, math.ceil(int(quota) / int(period)))]
    half = math.ceil(len(cores) / 2)
    return cores[:half], cores[half:] or cores


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for limit_file, stat_file, used_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if (limit := _read(CGROUP / limit_file)).isdecimal():
            stats = dict(line.split() for line in _read(CGROUP / stat_file).splitlines())
            free = min(free, int(limit) - int(stats.get(used_key, 0)))
    return free


def free_gpu_memory(python: list[str] | None = None) -> int | None:
    """None where the torch of that Python, or ours, finds no GPU, or where SPECTRE_CPU=1."""
    if os.environ.get("SPECTRE_CPU") == "1" or not shutil.which("nvidia-smi"):
        return None
    # In another process: torch would hold on to its memory, and the GPU's, for the whole demo.
    ask = [*(python or PYTHON), "-c", "import torch; print(torch.cuda.mem_get_info()[0])"]
    answer = subprocess.run(ask, capture_output=True, text=True)
    if answer.returncode == 0:
        return int(answer.stdout.split()[-1])
    reason = answer.stderr.strip().rpartition("\n")[2]
    log(f"warning: torch cannot use a GPU here, so the engines run on the CPU. {reason}")
    return None


def cuda_toolkit() -> dict[str, str]:
    """The variables with which SGLang can compile its GPU kernels. Raises if there is no nvcc."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    nvcc = on_path or shutil.which(f"{home or CUDA_HOME}/bin/nvcc")
    if nvcc is None:
        raise ToolError(
            "SGLang compiles its GPU kernels with nvcc, and there is none. Install the CUDA toolkit"
            " or set CUDA_HOME, or set SPECTRE_CPU=1 to run on the CPU"
        )
    # SGLang links against ../lib64 from nvcc. But nvcc may be a link or a script, and lib64, lib.
    ask = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    plan = subprocess.run(ask, capture_output=True, text=True).stderr
    if not (top := re.search(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)):
        return {}
    home = home or os.path.realpath(top[1])
    libraries = filter(None, [os.environ.get("LIBRARY_PATH"), f"{home}/lib"])
    return {"CUDA_HOME": home, "LIBRARY_PATH": os.pathsep.join(libraries)}


def has_compiler() -> bool:
    return shutil.which([*os.environ.get("CC", "").split(), "cc"][0]) is not None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
