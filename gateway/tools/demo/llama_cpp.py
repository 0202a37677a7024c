"""llama.cpp's server as the demo's drafter."""

import os
import shutil
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path

from spectre.gateway.tools.demo import gguf, machine
from spectre.gateway.tools.demo.engine import Engine
from spectre.gateway.tools.demo.models import Model
from spectre.gateway.tools.terminal import ToolError

# Weights in huge pages, not mapped from the file. A build or a C library without them ignores this.
CPU_ENVIRONMENT = {"LLAMA_ARG_LOAD_MODE": "none", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True)
class LlamaCpp(Engine):
    streams: int  # that it can draft for at once
    process_bytes = 0

    def command(self, gpu_share: float) -> list[str]:
        settings = self.settings
        address = ["--host", machine.HOST, "--port", str(settings.port), "--alias", settings.role]
        own = flags(settings.model, self.streams, settings.threads, on_cpu=settings.on_cpu)
        return [find_server(), *address, *own]

    def variables(self) -> dict[str, str]:
        return CPU_ENVIRONMENT if self.settings.on_cpu else {}

    def model_bytes(self) -> int:
        model = self.settings.model
        return model.memory("float16", kv_tokens(model, self.streams))


def find_server() -> str:
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    if found := shutil.which("llama-server", path=os.pathsep.join(folders)):
        return found
    raise ToolError(
        "there is no llama-server on PATH. Install llama.cpp, or build it with `make llama`"
    )


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def find_gguf(name: str) -> Model:
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ToolError(f"{path} is not a GGUF file")
    except OSError as error:
        raise ToolError(f"cannot read {path}: {error.strerror}") from None
    return Model(name, path.absolute(), {}, path.stat().st_size)


def as_gguf(model: Model) -> Model:
    return model if model.folder.is_file() else replace(model, folder=gguf.convert(model.folder))


def kv_tokens(model: Model, streams: int) -> int:
    return _slots(streams) * model.context


def flags(model: Model, streams: int, threads: int, *, on_cpu: bool) -> list[str]:
    """docs/tails.md gives the reasons."""
    return [
        *("--model", str(model.folder), "--threads", str(threads), "--metrics"),
        *("--parallel", str(_slots(streams)), "--ctx-size", str(kv_tokens(model, streams))),
        *("--no-cache-idle-slots", "--slot-prompt-similarity", "0", "--cache-ram", "1024"),
        *(("--flash-attn", "off", "--device", "none") if on_cpu else ()),
        *(("--cache-type-k", "q8_0") if on_cpu and model.head_size in (64, 128) else ()),
    ]


def _slots(streams: int) -> int:
    return 2 * streams  # drafts take only half of them
