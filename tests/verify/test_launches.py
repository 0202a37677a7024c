"""What only the Triton version has: splits, its own copy of the noise, and CUDA graphs."""

import pytest
import torch
import triton
import triton.language as tl

from engine_patches.verify import find_floors, kernel, kernel_noise, noise, reference, verify
from tests.verify.cases import (
    DEVICE,
    GPU,
    KERNEL,
    KERNEL_RUNS,
    assert_commits,
    draw_rows,
    make_batch,
    move,
)

# test_interpreter.py runs these where there is no GPU.
__test__ = KERNEL_RUNS


@triton.jit
def write_noise(seed, position, uniforms, gumbels, GROUPS: tl.constexpr):
    key0, key1 = kernel_noise.row_key(tl.load(seed), tl.load(position))
    groups = tl.arange(0, GROUPS)[:, None]
    uniform, _ = kernel_noise.leaders(key0, key1, groups)
    tl.store(uniforms + groups, uniform)
    ids = groups * kernel_noise.GROUP + tl.arange(0, kernel_noise.GROUP)[None, :]
    tl.store(gumbels + ids, kernel_noise.gumbel(key0, key1, groups))


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (-1, 5), (2**62 + 3, 2**31 + 1)])
def test_the_kernel_has_the_same_noise(seed, position):
    keys = torch.tensor([seed]), torch.tensor([position])
    uniforms, gumbels = (torch.empty(size, device=DEVICE) for size in (256, 256 * noise.GROUP))
    write_noise[(1,)](*(key.to(DEVICE) for key in keys), uniforms, gumbels, 256)
    expected, _ = noise.leaders(noise.row_key(*keys), torch.arange(256)[:, None])
    assert torch.equal(uniforms.cpu(), expected.flatten())
    expected = reference.gumbel(*keys, len(gumbels))[0]
    torch.testing.assert_close(gumbels.cpu(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("split_bytes", kernel.SPLIT_BYTES)
@pytest.mark.parametrize(
    ("dtype", "vocab_size"), [(torch.bfloat16, 128_256), (torch.float32, 20_011)]
)
def test_the_kernel_gives_one_answer_at_every_split(split_bytes, dtype, vocab_size):
    logits = torch.randn(2, vocab_size, generator=torch.Generator().manual_seed(0)).to(dtype) * 3
    logits[0, [vocab_size // 2, -1]] = 50
    batch = make_batch([1, 1], [0, 1.5])
    answers = reference.verify(logits, batch).tokens.tolist()
    assert_commits(KERNEL.launch(logits, batch, None, split_bytes), answers, 1)


def test_the_kernel_reaches_rows_past_2_to_the_31_elements():
    # Only three rows are touched, so on a CPU this takes next to no memory.
    logits = torch.empty(2**31 + 32, dtype=torch.bfloat16, device=DEVICE)
    logits = logits.as_strided((3, 32), (2**30, 1))
    logits[:] = torch.eye(32)[[4, 9, 20]]
    assert draw_rows(KERNEL, logits, 0).tolist() == [4, 9, 20]
    ones = torch.ones(3)
    logits[2] *= 5
    assert KERNEL.find_floors(logits, ones, ones.int(), ones, 0 * ones).tolist() == [1, 1, 5]


@pytest.mark.parametrize(("start", "length"), [(-1, 1), (3, 2), (2**31 - 1, 2), (0, 3), (0, -1)])
def test_the_kernel_commits_nothing_for_a_sequence_that_does_not_fit(start, length):
    batch = make_batch([1, length], [0, 0], starts=[1, start], rows=4)._replace(width=2)
    assert_commits(KERNEL.verify(torch.eye(4), batch), [[1], []], 2)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_cuda_graph_replays_the_kernels_on_new_values():
    logits = torch.randn(64, 32_000, device="cuda")
    batch = move(make_batch([4] * 16, [0, 0.7] * 8), "cuda")
    rules = [torch.full((64,), value, device="cuda") for value in (0.7, 50, 1.0, 0.0)]

    def step():
        return verify(logits, batch, floors=find_floors(logits, *rules))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        accepted = step()
    for _ in range(3):
        logits.normal_()
        batch.positions.add_(4)
        batch.tokens[1:] = logits.argmax(1)[:-1]
        graph.replay()
        expected = reference.verify(logits, batch, reference.find_floors(logits, *rules))
        assert torch.equal(accepted.counts, expected.counts)
        assert torch.equal(accepted.tokens, expected.tokens)
