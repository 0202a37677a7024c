"""Count how often find_floors reads a row, under Triton's interpreter.

`TRITON_INTERPRET=1 python -m tests.verify.reads` prints the counts in docs/benchmarks.md.
"""

import contextlib
import statistics
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from engine_patches.verify import reference
from tests.verify.cases import KERNEL, kept, rules

VOCAB_SIZE = 151_936


def zipf(exponent, seed, vocab_size=VOCAB_SIZE):
    """The token of rank r has a probability of r^-exponent. Likely tokens tend to have low ids."""
    generator = torch.Generator().manual_seed(seed)
    rarity = torch.arange(1, vocab_size + 1).log() + torch.randn(vocab_size, generator=generator)
    return -exponent * (rarity.argsort().argsort() + 1).log()[None]


def normal(deviation, seed, vocab_size=VOCAB_SIZE):
    """As a model with random weights gives."""
    return deviation * torch.randn(1, vocab_size, generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def counting_loads(logits):
    """The list gets, for each load, how many of the logits it read."""
    counts, load = [], InterpreterBuilder.create_masked_load
    first = logits.data_ptr()

    def counted(builder, pointers, mask, *rest):
        inside = (pointers.data >= first) & (pointers.data < first + logits.nbytes)
        counts.append(int((inside & mask.data).sum()))
        return load(builder, pointers, mask, *rest)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", counted):
        yield counts


def floors_and_reads(logits, *rule):
    with counting_loads(logits) as counts, np.errstate(all="ignore"):
        floors = KERNEL.find_floors(logits, *rule)
    return floors, sum(counts) / logits.shape[1]


def main():
    print("| Logits | Rule | Tokens kept | Reads, bf16 values | Reads, fp32 values |")
    print("|---|---|---|---|---|")
    for name, make, parameter, rule in [
        ("Zipf, exponent 1.5", zipf, 1.5, {"top_p": 0.95}),
        ("Zipf, exponent 1.3", zipf, 1.3, {"top_p": 0.95}),
        ("Zipf, exponent 1.1", zipf, 1.1, {"top_p": 0.95}),
        ("standard normal", normal, 1.0, {"top_p": 0.95}),
        ("standard normal", normal, 1.0, {"top_p": 0.95, "top_k": 50}),
    ]:
        rows, vectors = [make(parameter, seed) for seed in range(5)], rules(1, **rule)
        size = int(kept(rows[0], reference.find_floors(rows[0], *vectors)).sum())
        cells = [name, ", ".join(f"{key} {value}" for key, value in rule.items()), f"{size:,}"]
        for dtype in (torch.bfloat16, torch.float32):
            reads = [floors_and_reads(row.to(dtype).float(), *vectors)[1] for row in rows]
            cells.append(f"{statistics.mean(reads):.1f} ({min(reads):.1f} to {max(reads):.1f})")
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
