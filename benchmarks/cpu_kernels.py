"""Milliseconds that one core spends in a pass of SmolLM2-1.7B in bf16, on random weights.

python -m benchmarks.cpu_kernels
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence

import torch

from spectre.engine_patches.cpu import kernels
from spectre.engine_patches.cpu.packing import PackedWeight

LAYERS, HEADS, DIM, WEIGHTS = 24, 32, 64, 1.711e9
SHAPES = ((6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192))
ROWS = (*range(1, 9), 16, 32, 256)
CONTEXTS = (100, 1000, 3000)
CACHE_SLOTS = 24_000  # 200 MB, taken in turn, so that no call finds its keys in a processor cache


def best_ms(work: Callable[[int], object], widths: Sequence[int], rounds: int) -> list[float]:
    """In thread CPU time. The widths take turns, because a shared machine's speed drifts."""

    def once(rows: int) -> float:
        start = time.thread_time()
        work(rows)
        return (time.thread_time() - start) * 1000

    times = [[once(rows) for rows in widths] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def show(name: str, cells: Sequence[float]) -> None:
    print(f"{name:<18}" + "".join(f"{cell:7.0f}" for cell in cells), flush=True)


def matrices(library: kernels.Kernels) -> None:
    plain = [torch.randn(shape).bfloat16() for shape in SHAPES]
    layers = itertools.cycle([[PackedWeight(w.clone(), library) for w in plain] for _ in range(3)])
    inputs = {size: torch.randn(max(ROWS), size) for _, size in SHAPES}

    def layer(rows: int) -> None:
        for weight in next(layers):
            weight.multiply(inputs[weight.inputs][:rows])

    scale = WEIGHTS / sum(weight.numel() for weight in plain)
    show("matrices", [ms * scale for ms in best_ms(layer, ROWS, 7)])


def attention(library: kernels.Kernels) -> None:
    keys, values = torch.randn(2, CACHE_SLOTS, HEADS, DIM, dtype=torch.bfloat16)
    queries, out = torch.randn(2, max(CONTEXTS), HEADS, DIM)
    slots, turns = torch.arange(CACHE_SLOTS, dtype=torch.int32), itertools.count()

    def layer(total: int, rows: int) -> None:
        columns = torch.tensor([rows, total, next(turns) % (CACHE_SLOTS // total)])
        addresses = [tensor.data_ptr() for tensor in (*columns, slots)]
        sequences, shape = kernels.Sequences(1, *addresses, total), (HEADS, HEADS, DIM, DIM**-0.5)
        library.call("attention", queries, HEADS * DIM, keys, values, out, sequences, *shape)

    for total in CONTEXTS:
        times = best_ms(functools.partial(layer, total), ROWS[:-1], 5)
        show(f"attention at {total}", [ms * LAYERS for ms in times])
    (prefill,) = best_ms(lambda rows: layer(rows, rows), CONTEXTS[-1:], 1)
    print(f"attention in a prefill of {CONTEXTS[-1]} tokens: {prefill * LAYERS:.0f}")


def main() -> None:
    torch.set_num_threads(1)
    if (library := kernels.load(torch.bfloat16)) is None:
        raise SystemExit("the CPU kernels need a C compiler")
    show("rows", ROWS)
    matrices(library)
    attention(library)


if __name__ == "__main__":
    main()
