"""Random batches, and the implementations that this process can run.

These tests import the folder by its own name, so that they need no install on a GPU machine.
"""

import math
import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import engine_patches.verify as public
from engine_patches.verify import Batch, kernel, reference

OFF = 1 << 30
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
GPU = torch.cuda.is_available()
# Triton reads this once, at import, and engines would inherit it. Without a GPU,
# test_interpreter.py runs the kernel's cases in a process of their own.
KERNEL_RUNS = GPU or os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if GPU else "cpu"

if KERNEL_RUNS and not GPU:
    import numpy as np
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    # A GPU's maximum ignores NaN, and so does Triton 3.8's interpreter. That of 3.6 passes it on.
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    # These checks take a third of the time, and outside debug mode their results are dropped.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # Triton 3.6 calls int() on an array of one element, which NumPy 2.5 refuses.
    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def move(value, device):
    """Unlike Tensor.to, this keeps a view's strides and offset."""
    if isinstance(value, tuple):
        return type(value)(*(move(field, device) for field in value))
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    storage = value.new_empty(0).set_(value.untyped_storage()).to(device)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def on_device(function):
    def call(*args, **options):
        options = {name: move(value, DEVICE) for name, value in options.items()}
        return move(function(*(move(arg, DEVICE) for arg in args), **options), "cpu")

    return call


KERNEL = SimpleNamespace(
    verify=on_device(kernel.verify),
    launch=on_device(kernel.launch),
    find_floors=on_device(kernel.find_floors),
)
IMPLEMENTATIONS = [pytest.param(public, id="torch")]
if KERNEL_RUNS:
    IMPLEMENTATIONS.append(pytest.param(KERNEL, id="kernel"))
each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def make_batch(lengths, temperatures, *, seeds=None, positions=None, starts=None, rows=None):
    """Sequences back to back unless starts is given, with drafts that are all wrong."""
    count = len(lengths)
    starts = starts or [sum(lengths[:index]) for index in range(count)]
    return Batch(
        tokens=torch.full((rows or sum(lengths),), -1),
        starts=torch.tensor(starts, dtype=torch.int32),
        lengths=torch.tensor(lengths, dtype=torch.int32),
        temperatures=torch.tensor(temperatures, dtype=torch.float32),
        seeds=torch.tensor(seeds or range(count)),
        positions=torch.tensor(positions or [0] * count),
        width=max(lengths),
    )


def draw_rows(implementation, logits, temperature, floors=None, **keys):
    """One token from each row, each row a sequence."""
    batch = make_batch([1] * len(logits), [temperature] * len(logits), **keys)
    return implementation.verify(logits, batch, floors=floors).tokens[:, 0]


def random_logits(rng, rows, vocab_size):
    """A strided view whose surroundings would win, were they read, with awkward rows in it."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    offset, padding = rng.choice([(0, 0), (0, -vocab_size % 64), (0, 3), (1, 6)])
    wide = torch.full((rows, offset + vocab_size + padding), math.inf, dtype=rng.choice(DTYPES))
    logits = wide[:, offset : offset + vocab_size]
    for row in logits:
        row[:] = torch.randn(vocab_size, generator=generator) * rng.choice([0.1, 1, 3, 8])
        row += rng.choice([0, -40, 25])
        some = torch.rand(vocab_size, generator=generator) < rng.choice([0.001, 0.5, 0.999, 1])
        match rng.randrange(10):
            case 0 | 1:
                row[some] = -math.inf
            case 2:
                row[some] = math.nan
            case 3:
                row[torch.randint(vocab_size, (2,), generator=generator)] = math.inf
            case 4:
                row.round_()
            case 5:
                row[some] = torch.finfo(row.dtype).min
            case 6:
                row[-1] = row.max() + 1
    return logits


def random_case(seed):
    """Logits, a batch whose drafts are partly right, floors, and each sequence's right answer."""
    rng = random.Random(seed)
    count, width = rng.randint(1, 4), rng.choice([1, 2, 5])
    lengths = [rng.randint(1, width) for _ in range(count)]
    starts, rows = [], rng.choice([0, 0, 1])
    for length in lengths:
        starts.append(rows)
        rows += length + rng.choice([0, 0, 2])
    batch = make_batch(
        lengths,
        [rng.choice([0, 0, 1e-6, 0.3, 0.7, 1, 2, 100]) for _ in lengths],
        seeds=[rng.choice([0, -1, -(2**63), rng.getrandbits(63)]) for _ in lengths],
        positions=[rng.choice([0, rng.getrandbits(20), 2**31 - 2]) for _ in lengths],
        starts=starts,
        rows=rows,
    )._replace(width=width)
    logits = random_logits(rng, rows, rng.choice([1, 5, 16, 100, 2048, 4099, 9000]))
    floors = None
    if rng.random() < 0.4:
        floors = torch.tensor([rng.choice([-math.inf, float(rng.choice(row))]) for row in logits])

    answers = []
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        span = slice(start, start + length)
        draws = reference.sample(
            logits[span],
            batch.temperatures[index].expand(length),
            batch.seeds[index].expand(length),
            batch.positions[index] + torch.arange(length),
            None if floors is None else floors[span],
        )
        # The row after the last also holds the draw, as a trap for a walk that overruns.
        following = batch.tokens[start + 1 : start + 1 + length]
        following[:] = draws[: len(following)]
        accepted = rng.choice([length - 1, rng.randrange(length)])
        if accepted < length - 1:
            following[accepted] += rng.choice([1, -1, 2**32])
        answers.append(draws[: accepted + 1].tolist())
    return logits, batch, floors, answers


def kept(logits, floors):
    return (logits.float() >= floors[:, None]) & (logits > -math.inf)


def rules(rows, temperature=1.0, top_k=OFF, top_p=1.0, min_p=0.0):
    return (
        torch.full((rows,), float(temperature)),
        torch.full((rows,), top_k, dtype=torch.int32),
        torch.full((rows,), float(top_p)),
        torch.full((rows,), float(min_p)),
    )


def assert_commits(accepted, answers, width):
    assert accepted.counts.dtype == accepted.tokens.dtype == torch.int32
    assert accepted.tokens.tolist() == [answer + [0] * (width - len(answer)) for answer in answers]
    assert accepted.counts.tolist() == [len(answer) for answer in answers]
