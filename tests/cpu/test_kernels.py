"""The C kernels against torch, at every vector width. The compiler emulates those the CPU lacks."""

import functools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from spectre.engine_patches.cpu import kernels
from spectre.engine_patches.cpu.packing import PackedWeight

DTYPES = [torch.bfloat16, torch.float32]
# The stored type, the vector width, and whether matrices are multiplied in integers.
BUILDS = [(torch.bfloat16, 8, 1), (torch.bfloat16, 16, 1), (torch.bfloat16, 4, 0)]
BUILDS += [(torch.float32, 8, 0), (torch.float32, 16, 0)]


@functools.cache
def library(dtype, lanes, integer):
    flags = [*kernels.TYPE_FLAGS[dtype], f"-DLANES={lanes}", f"-DINTEGER={integer}"]
    return kernels.Kernels(kernels.build(flags))


@pytest.mark.parametrize(("dtype", "lanes", "integer"), BUILDS)
def test_a_packed_matrix_multiplies_the_same_at_any_width(dtype, lanes, integer):
    torch.manual_seed(0)
    inputs = 552 if integer else 37
    plain, x = torch.randn(224, inputs).to(dtype), torch.randn(101, inputs)
    packed = PackedWeight(plain.clone(), library(dtype, lanes, integer))
    whole = packed.multiply(x)
    slack = {"atol": 0.02, "rtol": 0} if integer else {}  # of outputs that are about 23
    torch.testing.assert_close(whole, x @ plain.float().T, **slack)
    for rows in range(1, 15):
        assert torch.equal(packed.multiply(x[rows : 2 * rows]), whole[rows : 2 * rows])
    ids = torch.randperm(len(plain))
    kept = packed.lookup(ids)
    exact = plain[ids].abs() >= (2**-4 if integer else 0)
    assert torch.equal(kept[exact], plain[ids][exact])
    torch.testing.assert_close(kept, plain[ids], atol=2**-12, rtol=0)
    packed.unpack()
    assert torch.equal(packed.weight[ids], kept)
    packed.repack()
    assert torch.equal(packed.multiply(x), whole)


@pytest.mark.parametrize("token", [-1, 32])
def test_a_token_outside_the_embedding_is_refused(token):
    packed = PackedWeight(torch.ones(32, 8), kernels.load(torch.float32))
    with pytest.raises(IndexError, match="32 rows"):
        packed.lookup(torch.tensor([0, token]))


def attend(library, queries, keys, values, table, widths, totals):
    columns = [torch.tensor(column) for column in (widths, totals, range(len(widths)))]
    addresses = [tensor.data_ptr() for tensor in (*columns, table)]
    sequences = kernels.Sequences(len(widths), *addresses, table.stride(0))
    out, (_, heads, dim) = torch.empty_like(queries), queries.shape
    shape = heads, keys.shape[1], dim, dim**-0.5
    library.call("attention", queries, queries.stride(0), keys, values, out, sequences, *shape)
    return out


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(4, 4, 64), (9, 3, 64), (2, 1, 24), (1, 1, 256)]
)
@pytest.mark.parametrize("build", BUILDS)
def test_ragged_attention_equals_torchs_and_is_the_same_at_any_width(build, heads, kv_heads, dim):
    torch.manual_seed(0)
    widths, totals = [5, 1, 140, 1], [133, 1, 140, 64]
    keys, values = torch.randn(2, 600, kv_heads, dim).to(build[0])
    table = torch.randperm(600, dtype=torch.int32).view(4, 150)
    queries = torch.randn(sum(widths), heads, dim)
    run = functools.partial(attend, library(*build))
    out = run(queries, keys, values, table, widths, totals)
    for query, got, slots, total in zip(
        queries.split(widths), out.split(widths), table, totals, strict=True
    ):
        visible = torch.ones(len(query), total, dtype=torch.bool).tril(total - len(query))
        inputs = query, keys[slots[:total]].float(), values[slots[:total]].float()
        expected = scaled_dot_product_attention(
            *(tensor.transpose(0, 1) for tensor in inputs), attn_mask=visible, enable_gqa=True
        )
        torch.testing.assert_close(got, expected.transpose(0, 1))
    for width in range(1, 15):
        part = slice(126, 126 + width)  # the wider ones reach into a second chunk of keys
        narrow = run(queries[part], keys, values, table[2:], [width], [120 + width])
        assert torch.equal(narrow, out[part])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_prefill_with_rising_scores_equals_torchs(dtype):
    """More rows than one pass holds, and scores whose exponentials would overflow."""
    torch.manual_seed(0)
    keys, values = torch.randn(2, 300, 3, 128)
    keys, values = (keys + torch.arange(300)[:, None, None] / 20).to(dtype), values.to(dtype)
    queries, table = torch.randn(300, 6, 128) + 1, torch.arange(300, dtype=torch.int32)[None]
    got = attend(kernels.load(dtype), queries, keys, values, table, [300], [300])
    inputs = (tensor.double().transpose(0, 1) for tensor in (queries, keys, values))
    expected = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(got, expected.transpose(0, 1).float(), atol=1e-3, rtol=0)


def test_without_a_compiler_it_says_so_and_leaves_the_work_to_torch(monkeypatch, caplog):
    monkeypatch.setenv("CC", "false")
    assert kernels.load.__wrapped__(torch.bfloat16) is None
    assert "Install a C compiler" in caplog.text
