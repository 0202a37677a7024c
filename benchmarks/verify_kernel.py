"""Time verification against its alternatives: the Triton kernels on a GPU, else the torch version.

Run `python benchmarks/verify_kernel.py`. It needs torch and triton, and no install of this project.
It prints Markdown.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from engine_patches.verify import Accepted, Batch, find_floors, reference, verify

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TEMPERATURE, TOP_P = 0.7, 0.9
LARGE_BYTES = 256e6  # smaller logits are bound by launches, not by memory
RIVALS = ("eager", "compile", "flashinfer", "reference")
SLOW_TO_BUILD = ["compile", "flashinfer"]  # minutes, with cold caches
SHAPE_TITLES = ("Batch", "Width", "Vocabulary")

Side = Callable[[], object]


@dataclass
class Result:
    batch: int
    width: int
    vocab: int
    bytes: int
    seconds: dict[str, float]  # each side's median
    spread: dict[str, float]  # its interquartile range, over that
    share_of_bandwidth: float | None

    def micros(self, side: str) -> str:
        return f"{self.seconds[side] * 1e6:.1f} ({self.spread[side]:.0%})"

    def ratio(self, rival: str, side: str = "ours") -> str:
        return f"{self.seconds[rival] / self.seconds[side]:.1f}x" if rival in self.seconds else "-"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for name, meaning, on_gpu, on_cpu in (
        ("batch", "sequences", [1, 32, 128], [1]),
        ("width", "rows of each sequence", [1, 4, 8], [1, 2, 4, 8]),
        ("vocab", "vocabulary sizes", [32_000, 128_256, 262_144], [49_152]),
    ):
        default = on_gpu if GPU else on_cpu
        parser.add_argument(f"--{name}", type=positive, nargs="+", default=default, help=meaning)
    dtypes = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="SGLang gives float32")
    parser.add_argument("--rounds", type=positive, default=21, help="timings of each side")
    parser.add_argument(
        "--skip", choices=RIVALS[1:], nargs="*", default=SLOW_TO_BUILD, help="rivals"
    )
    parser.add_argument("--json", type=Path, help="a file for the same results")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def make_inputs(sequences: int, width: int, vocab: int, dtype: torch.dtype) -> tuple[Tensor, Batch]:
    """Flat logits, as of a model with random weights, and no drafts yet."""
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


def with_zipf_law(logits: Tensor) -> Tensor:
    """Peaked as a trained model's are: top-p keeps tens of tokens, not thousands."""
    ranks = torch.randperm(logits.shape[1], device=DEVICE) + 1
    return (logits * 0.05).sub_(ranks.log(), alpha=1.5 * TEMPERATURE)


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
    zipf, no_heat = with_zipf_law(logits), 0 * rules[0]
    for each in (zipf, logits):
        check_floors(each, rules)
    sides: dict[str, Side] = {
        "ours": lambda: verify(logits, batch),
        "greedy": lambda: verify(logits, greedy),
        "floors_zipf": lambda: find_floors(zipf, *rules),
        "floors_flat": lambda: find_floors(logits, *rules),
        "floors_greedy": lambda: find_floors(logits, no_heat, *rules[1:]),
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


def check_floors(logits: Tensor, rules: list[Tensor]) -> None:
    """Masses are summed in float32, so a token at the very edge of top-p may fall either way."""
    last = logits[-4:]
    temperatures, top_ks, top_ps, min_ps = (rule[-4:] for rule in rules)
    least, most = (
        last >= reference.find_floors(last, temperatures, top_ks, top_ps + slack, min_ps)[:, None]
        for slack in (-1e-5, 1e-5)
    )
    kept = last >= find_floors(logits, *rules)[-4:, None]
    if not ((least <= kept) & (kept <= most)).all():
        raise SystemExit(f"wrong floors on logits of shape {list(logits.shape)}")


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


def measure(shape: tuple[int, int, int], options: argparse.Namespace, evict: Tensor) -> Result:
    logits, batch = make_inputs(*shape, getattr(torch, options.dtype))
    batch = with_right_drafts(logits, batch)
    check(logits, batch)
    sides = make_sides(logits, batch, options.skip)
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, name in itertools.product(range(options.rounds), sides):
        times[name].append(seconds(sides[name], evict))
    medians, spreads = {}, {}
    for name, series in times.items():
        series.sort()
        medians[name] = statistics.median(series)
        spreads[name] = (series[len(series) * 3 // 4] - series[len(series) // 4]) / medians[name]
    share = logits.nbytes / medians["ours"] / card_bandwidth() if GPU else None
    return Result(*shape, logits.nbytes, medians, spreads, share)


def summarize(results: list[Result]) -> dict[str, float | None]:
    ratios = [r.seconds["eager"] / r.seconds["ours"] for r in results if "eager" in r.seconds]
    shares = [r.share_of_bandwidth for r in results if r.bytes >= LARGE_BYTES]
    return {
        "least_over_eager": min(ratios, default=None),
        "least_share_of_bandwidth": min(filter(None, shares), default=None),
    }


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(caption: str, *titles: str) -> None:
    print(f"\n{caption}\n")
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_verify_row(result: Result) -> None:
    share = result.share_of_bandwidth
    print_row(
        result.batch,
        result.width,
        result.vocab,
        f"{result.bytes / 1e6:.1f}",
        result.micros("ours"),
        f"{result.bytes / result.seconds['ours'] / 1e9:.1f}",
        "-" if share is None else f"{share:.0%}",
        result.micros("greedy"),
        *map(result.ratio, RIVALS),
    )


def print_floors(results: list[Result]) -> None:
    caption = f"`find_floors` at top-p {TOP_P}. The last column is a sort's time over flat logits'."
    print_header(caption, *SHAPE_TITLES, "Zipf logits", "Flat logits", "Greedy rows", "sort")
    for result in results:
        times = map(result.micros, ("floors_zipf", "floors_flat", "floors_greedy"))
        over_sort = result.ratio("sort", "floors_flat")
        print_row(result.batch, result.width, result.vocab, *times, over_sort)


def main() -> None:
    options = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    evict = torch.ones(2**27 if GPU else 0, device=DEVICE)
    machine = "One CPU core"
    if GPU:
        machine = f"{torch.cuda.get_device_name()}, {card_bandwidth() / 1e9:.0f} GB/s"
    print(f"{machine}; torch {torch.__version__}; {options.dtype}; temperature {TEMPERATURE}.")
    print(f"Times are in microseconds: the median of {options.rounds} interleaved rounds", end=" ")
    print("(and the interquartile range).")

    titles = "MB", "Sampled", "GB/s", "Share of bandwidth", "Greedy", *RIVALS
    print_header("`verify`. A rival's column is its time over ours.", *SHAPE_TITLES, *titles)
    results = []
    for shape in itertools.product(options.batch, options.width, options.vocab):
        results.append(measure(shape, options, evict))
        print_verify_row(results[-1])
        torch.cuda.empty_cache()
    print_floors(results)

    summary = summarize(results)
    if ratio := summary["least_over_eager"]:
        print(f"\nLeast speed-up over eager torch: {ratio:.1f}x.")
    if share := summary["least_share_of_bandwidth"]:
        print(f"Least share of memory bandwidth, on logits of 256 MB and more: {share:.0%}.")
    if options.json:
        shapes = [asdict(result) for result in results]
        report = {"machine": machine, "dtype": options.dtype, "shapes": shapes, **summary}
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
