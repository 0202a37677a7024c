"""Compiles the C kernels for this processor, once, and calls them.

Every sum runs in an order that does not depend on the other rows, so a token's logits have the same
bits at any verify width and batch size. No kernel uses bf16 instructions, which many CPUs lack.
"""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
TYPE_FLAGS = {torch.bfloat16: ["-DBF16"], torch.float32: []}
MAX_HEAD_DIM = 256


class Sequences(ctypes.Structure):
    _fields_ = (
        ("count", c_int64),
        ("widths", c_void_p),
        ("totals", c_void_p),
        ("table_rows", c_void_p),
        ("table", c_void_p),
        ("table_stride", c_int64),
    )


class Kernels:
    """The kernels for one type of stored weights. Activations are float32."""

    def __init__(self, path: Path) -> None:
        self._library = library = ctypes.CDLL(str(path))
        pointer, size = c_void_p, c_int64
        library.linear.argtypes = [pointer] * 3 + [size] * 4
        library.attention.argtypes = [pointer, size, *[pointer] * 4, *[size] * 3, c_float, size]
        library.llama.argtypes = [*[pointer] * 3, size, *[pointer] * 3, size]
        library.gpt2.argtypes = [*[pointer] * 3, size, *[pointer] * 2, size]
        library.pack.argtypes = [pointer] * 2 + [size] * 3
        library.lookup.argtypes = [pointer] * 3 + [size] * 4
        library.scale_bytes.argtypes = [size]
        self.lanes: int = library.lanes()
        self.input_multiple: int = library.input_multiple()

    def scale_bytes(self, inputs: int) -> int:
        """What packing adds to each row of a matrix."""
        return int(self._library.scale_bytes(inputs))

    def call(self, name: str, *arguments: torch.Tensor | ctypes.Structure | float) -> None:
        """Tensors have to be contiguous; the C side sees only their address."""
        plain = [
            value.data_ptr()
            if isinstance(value, torch.Tensor)
            else ctypes.addressof(value)
            if isinstance(value, ctypes.Structure)
            else value
            for value in arguments
        ]
        if getattr(self._library, name)(*plain, torch.get_num_threads()):
            raise MemoryError(f"the CPU kernel {name} ran out of memory")


@functools.cache
def load(dtype: torch.dtype) -> Kernels | None:
    """None where there is no kernel for this type, or no compiler: torch then does the work."""
    if dtype not in TYPE_FLAGS:
        return None
    try:
        return Kernels(build(TYPE_FLAGS[dtype]))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(
            "SPECTRE cannot compile its CPU kernels, so wide steps will be several times slower."
            " Install a C compiler with OpenMP (gcc), or name one in CC. Cause: %s",
            getattr(error, "stderr", None) or error,
        )
        return None


def build(flags: list[str]) -> Path:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [*shlex.split(os.environ.get("CC") or "cc"), native, *flags]
    command += ["-O3", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-Wno-psabi"]
    # For some processors GCC fuses no multiply-add in a lone chain, which a width of 1 can be.
    command += ["--param=avoid-fma-max-bits=0"]
    # The predefined macros name the compiler's version and this processor's instruction sets,
    # so a cache that several machines share stays right.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    texts = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((command, macros, texts)).encode()).hexdigest()[:20]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spectre"
    library = cache / f"kernels-{digest}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = Path(folder) / library.name
            _run([*command, "-shared", *map(str, SOURCES.glob("*.c")), "-lm", "-o", str(built)])
            built.replace(library)
    return library


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
