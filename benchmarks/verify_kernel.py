"""Time verification against its alternatives: the Triton kernels on a GPU, else the torch version.

Run `python benchmarks/verify_kernel.py`. It needs torch and triton, and no install of this project.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from engine_patches.verify import Accepted, Batch, find_floors, reference, verify

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TEMPERATURE, TOP_P = 0.7, 0.9
TARGET_OVER_EAGER, TARGET_SHARE, TARGET_FROM_BYTES = 5, 0.7, 256e6
RIVALS = ("eager", "compile", "flashinfer", "reference")
HEADER = ("batch", "width", "vocab", "MB", "us", "spread", "GB/s", "of card", "greedy us")
HEADER += (*RIVALS, "floors us", "sort")

Side = Callable[[], object]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for name, meaning, on_gpu, on_cpu in (
        ("batch", "sequences", [1, 16, 64, 256], [1]),
        ("width", "rows of each sequence", [2, 8, 16], [1, 2, 4, 8]),
        ("vocab", "vocabulary sizes", [32_000, 128_256, 256_000], [49_152]),
    ):
        default = on_gpu if GPU else on_cpu
        parser.add_argument(f"--{name}", type=positive, nargs="+", default=default, help=meaning)
    dtypes = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtype", choices=dtypes, default=dtypes[0 if GPU else 2], help="logits")
    parser.add_argument("--rounds", type=positive, default=21, help="timings of each side")
    parser.add_argument("--skip", choices=RIVALS[1:], nargs="+", default=[], help="rivals")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def make_inputs(sequences: int, width: int, vocab: int, dtype: torch.dtype) -> tuple[Tensor, Batch]:
    """Logits about as spread as a language model's, and no drafts yet."""
    logits = torch.randn(sequences * width, vocab, dtype=dtype, device=DEVICE).mul_(3)
    index = torch.arange(sequences, device=DEVICE)
    return logits, Batch(
        tokens=index.new_zeros(len(logits)),
        starts=(index * width).int(),
        lengths=torch.full_like(index, width).int(),
        temperatures=torch.full((sequences,), TEMPERATURE, device=DEVICE),
        seeds=index,
        positions=index + 100,
        width=width,
    )


def with_right_drafts(logits: Tensor, batch: Batch) -> Batch:
    """The worst case for a CPU, which stops at a rejection. A GPU samples every row anyway."""
    rows = torch.arange(len(logits), device=DEVICE)
    owners, steps = rows // batch.width, rows % batch.width
    keys = batch.temperatures[owners], batch.seeds[owners], batch.positions[owners] + steps
    draws = verify(logits, Batch(rows, rows.int(), torch.ones_like(rows).int(), *keys, 1)).tokens
    return batch._replace(tokens=draws[:, 0].long().roll(1))


def eager(logits: Tensor, batch: Batch) -> Accepted:
    """The cheapest plain torch: its own random numbers, so no seeds, and no care for NaN."""
    scaled = logits.view(len(batch.starts), batch.width, -1) / batch.temperatures[:, None, None]
    gumbel = -torch.rand_like(scaled).log_().neg_().log_()
    return reference.walk((scaled + gumbel).argmax(2).flatten(), batch)


def flashinfer_side(logits: Tensor, batch: Batch) -> Side:
    from flashinfer import sampling

    drafts = batch.tokens.view(-1, batch.width)[:, 1:].int().contiguous()
    draft_probs = torch.zeros(*drafts.shape, logits.shape[1], device=DEVICE)
    draft_probs.scatter_(2, drafts.long()[:, :, None], 1.0)

    def run() -> object:
        probs = sampling.softmax(logits, TEMPERATURE).view(len(drafts), batch.width, -1)
        return sampling.chain_speculative_sampling(draft_probs, drafts, probs)

    return run


def make_sides(logits: Tensor, batch: Batch, skip: list[str]) -> dict[str, Side]:
    greedy = with_right_drafts(logits, batch._replace(temperatures=0 * batch.temperatures))
    rules = [
        torch.full((len(logits),), value, device=DEVICE)
        for value in (TEMPERATURE, 1 << 30, TOP_P, 0.0)
    ]
    sides: dict[str, Side] = {
        "ours": lambda: verify(logits, batch),
        "greedy": lambda: verify(logits, greedy),
        "floors": lambda: find_floors(logits, *rules),
        "eager": lambda: eager(logits, batch),
        "reference": lambda: reference.verify(logits, batch),
        "sort": lambda: (logits.float() / TEMPERATURE).softmax(1).sort().values.cumsum(1),
    }
    if "compile" not in skip:
        torch.compiler.reset()
        compiled = torch.compile(eager, dynamic=False)
        sides["compile"] = lambda: compiled(logits, batch)
    if GPU and "flashinfer" not in skip:
        try:
            sides["flashinfer"] = flashinfer_side(logits, batch)
        except (ImportError, torch.OutOfMemoryError) as error:
            print(f"flashinfer is left out: {error}", file=sys.stderr)
    return {name: side for name, side in sides.items() if name not in skip and runs(name, side)}


def runs(name: str, side: Side) -> bool:
    """Warm a side up. A rival may lack memory or a compiler; our own sides have to run."""
    try:
        side()
    except Exception as error:
        if name not in (*RIVALS, "sort"):
            raise
        print(f"{name} is left out: {repr(error)[:200]}", file=sys.stderr)
        return False
    return True


def check(logits: Tensor, batch: Batch) -> None:
    """Compare the last sequences with the reference, which may not have the memory for all."""
    count = min(4, len(batch.starts))
    rows = count * batch.width
    last = Batch(
        batch.tokens[-rows:], batch.starts[:count], *(x[-count:] for x in batch[2:-1]), batch.width
    )
    expected = reference.verify(logits[-rows:], last)
    if not all(map(torch.equal, (x[-count:] for x in verify(logits, batch)), expected)):
        raise SystemExit(f"wrong answer on logits of shape {list(logits.shape)}")


def seconds(side: Side, evict: Tensor) -> float:
    if not GPU:
        started = time.perf_counter()
        side()
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the host queues the launches, so no side pays for Python, as in a CUDA
    # graph. The cache is emptied by reading: writing would leave it lines to write back.
    torch.cuda._sleep(10_000_000)
    evict.sum()
    start.record()
    side()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def card_bandwidth() -> float:
    """Bytes a second by the memory's clock and bus, which is more than any kernel reaches."""
    import triton

    card = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    return 2 * card["mem_clock_rate"] * 1e3 * card["mem_bus_width"] / 8


def print_row(*cells: object) -> None:
    padded = (f"{cell:>{max(len(title), 7)}}" for cell, title in zip(cells, HEADER, strict=True))
    print(*padded, flush=True)


def main() -> None:
    options = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    bandwidth = card_bandwidth() if GPU else math.nan
    evict = torch.ones(2**27 if GPU else 0, device=DEVICE)
    machine = (
        f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s" if GPU else "one CPU core"
    )
    print(f"{machine}; torch {torch.__version__}; {options.dtype}; temperature {TEMPERATURE}")
    print(f"Medians of {options.rounds} interleaved rounds. Spread is the interquartile range.")
    print(f"A rival's column is its time over ours. Floors and sort are for top-p {TOP_P}.")
    print_row(*HEADER)

    over_eager, shares = [], []
    for shape in itertools.product(options.batch, options.width, options.vocab):
        logits, batch = make_inputs(*shape, getattr(torch, options.dtype))
        batch = with_right_drafts(logits, batch)
        check(logits, batch)
        sides = make_sides(logits, batch, options.skip)
        times: dict[str, list[float]] = {name: [] for name in sides}
        for _, name in itertools.product(range(options.rounds), sides):
            times[name].append(seconds(sides[name], evict))
        medians = {name: statistics.median(series) for name, series in times.items()}
        ours, ranked = medians["ours"], sorted(times["ours"])
        rate = logits.nbytes / ours
        print_row(
            *shape,
            f"{logits.nbytes / 1e6:.1f}",
            f"{ours * 1e6:.1f}",
            f"{(ranked[len(ranked) * 3 // 4] - ranked[len(ranked) // 4]) / ours:.0%}",
            f"{rate / 1e9:.1f}",
            f"{rate / bandwidth:.0%}" if GPU else "-",
            f"{medians['greedy'] * 1e6:.1f}",
            *(f"{medians[name] / ours:.1f}x" if name in sides else "-" for name in RIVALS),
            f"{medians['floors'] * 1e6:.1f}",
            f"{medians['sort'] / medians['floors']:.1f}x" if "sort" in sides else "-",
        )
        over_eager += [medians["eager"] / ours] if "eager" in sides else []
        shares += [rate / bandwidth] if logits.nbytes >= TARGET_FROM_BYTES else []
        del logits, batch, sides
        torch.cuda.empty_cache()

    if GPU and over_eager:
        print(f"Least over eager torch: {min(over_eager):.1f}x (target {TARGET_OVER_EAGER}x)")
    if GPU and shares:
        print(
            f"Least share of bandwidth from 256 MB: {min(shares):.0%} (target {TARGET_SHARE:.0%})"
        )


if __name__ == "__main__":
    main()
