"""Compile the kernels for cards that are not here, by way of the real launch code.

`python -m tests.verify.binaries` lists the registers and spills of every variant.
"""

import contextlib
import functools
import itertools
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_patches.verify import (
    kernel,
    kernel_floors,
    kernel_sample,
    kernel_shortlist,
    kernel_walk,
)
from tests.verify.cases import DTYPES, make_batch

ARCHITECTURES = (80, 90, 100)
KERNELS = (
    kernel_sample.sample_splits,
    kernel_walk.walk_drafts,
    kernel_shortlist.shortlist_columns,
    kernel_floors.bisect_floors,
)


class Binary(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    ptx: str
    programs: int


@contextlib.contextmanager
def compiling_for(architecture, kernels=KERNELS):
    """Launches in this block compile and do not run. The list gets a Binary for each."""
    binaries = []
    driver = mock.Mock()
    driver.get_current_device.return_value = f"sm_{architecture}"
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)

    def compile_only(run):
        def record(*args, grid, **options):
            compiled = run(*args, grid=grid, **{**options, "warmup": True})
            binaries.append(Binary(compiled.name, *usage(compiled), compiled.asm["ptx"], grid[0]))

        return record

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        for function in kernels:
            stack.enter_context(mock.patch.object(function, "run", compile_only(function.run)))
        yield binaries


@functools.cache
def usage(compiled):
    """Registers, and bytes spilled."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        used = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(used["REG"]), int(used["STACK"]) + int(used["LOCAL"])


def launch(dtype, vocab_size, split_bytes, with_floors):
    logits, ones = torch.zeros(2, vocab_size, dtype=dtype), torch.ones(2)
    floors = kernel.find_floors(logits, ones, ones.int(), ones, ones) if with_floors else None
    kernel.launch(logits, make_batch([2], [1.0]), floors, split_bytes)


def main():
    spills = 0
    variants = (DTYPES, (32_000, 50_257), kernel.SPLIT_BYTES, (False, True))
    for architecture, *variant in itertools.product(ARCHITECTURES, *variants):
        with compiling_for(architecture) as binaries:
            launch(*variant)
        cells = (f"{each.name} {each.registers} ({each.spilled_bytes} B)" for each in binaries)
        print(f"sm_{architecture}", *variant, *cells, sep="\t", flush=True)
        spills += sum(each.spilled_bytes for each in binaries)
    raise SystemExit(f"{spills} bytes spilled" if spills else 0)


if __name__ == "__main__":
    main()
