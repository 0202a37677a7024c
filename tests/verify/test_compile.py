import pytest
import torch
import triton
import triton.language as tl

from engine_patches.verify import kernel
from tests.verify.binaries import ARCHITECTURES, compiling_for, launch
from tests.verify.cases import make_batch

SMALLEST, *_, LARGEST = kernel.SPLIT_BYTES

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="nothing is compiled")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "vocab_size", "split_bytes", "with_floors"),
    [  # The largest split needs the most registers.
        (torch.bfloat16, 32_000, LARGEST, True),
        (torch.float16, 50_257, LARGEST, False),
        (torch.float32, 32_000, LARGEST, True),
        (torch.float32, 32_000, SMALLEST, False),
    ],
)
def test_compiles_without_spills(architecture, dtype, vocab_size, split_bytes, with_floors):
    with compiling_for(architecture) as binaries:
        launch(dtype, vocab_size, split_bytes, with_floors)
    names = ["bisect_floors"] * with_floors + ["sample_splits", "walk_drafts"]
    assert [(each.name, each.spilled_bytes) for each in binaries] == [(name, 0) for name in names]
    assert all(f".target sm_{architecture}" in each.ptx for each in binaries)
    # A group's peak has to ignore NaN.
    assert "max.NaN" not in binaries[-2].ptx
    if vocab_size % 8 == 0:
        # Each of the 128 threads reads its part of the split once, 16 bytes at a time.
        assert binaries[-2].ptx.count("ld.global.v4.b32") == split_bytes // (128 * 16)


def test_other_shapes_and_offsets_need_no_other_binary():
    with compiling_for(90) as binaries:
        for count, width, vocab_size in [(1, 1, 16), (3, 16, 32_000), (2, 17, 50_260)]:
            batch = make_batch([width] * (count + 1), [1.0] * (count + 1))
            sliced = batch._make([*(field[count % 2 :] for field in batch[:-1]), width])
            kernel.verify(torch.zeros(2, vocab_size), sliced, split_bytes=SMALLEST)
    assert len(set(binaries)) == 2


@triton.jit
def hoard(values):
    places = values + tl.arange(0, 512 * 32)
    loaded = tl.load(places)
    tl.store(places, loaded - tl.max(loaded))


def test_a_spill_would_be_seen():
    with compiling_for(90, [hoard]) as binaries:
        hoard[(1,)](torch.zeros(1), num_warps=1)
    assert binaries[0].spilled_bytes > 0
