import re

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from engine_patches.verify import Batch, kernel
from tests.verify.binaries import ARCHITECTURES, compiling_for, launch
from tests.verify.cases import make_batch

LARGEST = max(kernel.SPLIT_BYTES)

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="nothing is compiled")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "vocab_size", "split_bytes", "with_floors"),
    [  # The largest split needs the most registers.
        (torch.bfloat16, 32_000, LARGEST, True),
        (torch.float16, 50_257, LARGEST, False),
        (torch.float32, 32_000, LARGEST, True),
    ],
)
def test_compiles_without_spills(architecture, dtype, vocab_size, split_bytes, with_floors):
    with compiling_for(architecture) as binaries:
        launch(dtype, vocab_size, split_bytes, with_floors)
    names = ["shortlist_columns", "bisect_floors"] * with_floors + ["sample_splits", "walk_drafts"]
    assert [(each.name, each.spilled_bytes) for each in binaries] == [(name, 0) for name in names]
    assert all(f".target sm_{architecture}" in each.ptx for each in binaries)
    # Tensor-parallel ranks have to agree, and atomics would add in another order on each.
    assert not any(re.search(r"\b(atom|red)\.", each.ptx) for each in binaries)
    # A group's peak has to ignore NaN.
    assert "max.NaN" not in binaries[-2].ptx
    if vocab_size % 8 == 0:
        # Each of the 128 threads reads its part of the split once, 16 bytes at a time.
        assert binaries[-2].ptx.count("ld.global.v4.b32") == split_bytes // (128 * 16)


def step(sequences, width, vocab_size, *, cut=False, offset=0):
    """On the meta device, where reading a value raises an error."""
    batch = make_batch([width] * sequences, [1.0] * sequences)
    padded = (torch.cat([field[:offset], field]).to("meta") for field in batch[:-1])
    batch = Batch(*(field[offset:] for field in padded), width)
    logits = torch.empty(sequences * width, vocab_size, device="meta")
    ones, top_ks = (logits.new_empty(len(logits), dtype=x) for x in (torch.float32, torch.int32))
    floors = kernel.find_floors(logits, ones, top_ks, ones, ones) if cut else None
    return lambda: kernel.verify(logits, batch, floors)


def test_nothing_is_compiled_after_the_first_call(monkeypatch):
    monkeypatch.setattr(kernel, "_multiprocessors", lambda _: 132)
    kernel._compile_all.cache_clear()
    with compiling_for(90) as binaries:
        step(1, 1, 32_000)()
        first = {each.ptx for each in binaries}
        binaries.clear()
        for shape in [(1, 1, 32_000), (3, 17, 151_936), (256, 16, 256_000), (16, 2, 50_272)]:
            for cut, offset in [(False, 0), (True, 1)]:
                step(*shape, cut=cut, offset=offset)()
    assert {each.ptx for each in binaries} == first
    assert len(first) == 2 * len(kernel.SPLIT_BYTES) + 3
    assert not any(each.spilled_bytes for each in binaries)


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.bytes = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.add(function.overloadpacket.__name__)
        self.bytes += result.nbytes
        return result


@pytest.mark.parametrize(("sequences", "width"), [(1, 2), (256, 16)])
def test_a_step_is_two_launches_and_a_little_scratch(monkeypatch, sequences, width):
    monkeypatch.setattr(kernel, "_multiprocessors", lambda _: 132)
    kernel._compile_all.cache_clear()
    run = step(sequences, width, 256_000)
    with compiling_for(90) as binaries, TorchCalls() as calls:
        run()
    sample, walk = (each for each in binaries if each.programs)
    assert (sample.name, walk.name) == ("sample_splits", "walk_drafts")
    assert sample.programs >= 132
    assert calls.names <= {"empty", "new_empty"}
    assert calls.bytes < sequences * width * 256_000 // 100


@triton.jit
def hoard(values):
    places = values + tl.arange(0, 256 * 32)
    loaded = tl.load(places)
    tl.store(places, loaded - tl.max(loaded))


def test_a_spill_would_be_seen():
    with compiling_for(90, [hoard]) as binaries:
        hoard[(1,)](torch.zeros(1), num_warps=1)
    assert binaries[0].spilled_bytes > 0
