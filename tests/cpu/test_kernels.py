"""The C kernels against torch, at every vector width. The compiler emulates those the CPU lacks."""

import functools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from spectre.engine_patches.cpu import kernels
from spectre.engine_patches.cpu.packing import PackedWeight

DTYPES = [torch.bfloat16, torch.float32]


@functools.cache
def library(dtype, lanes):
    return kernels.Kernels(kernels.build([*kernels.TYPE_FLAGS[dtype], f"-DLANES={lanes}"]))


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_matrix_multiplies_the_same_at_any_width(dtype, lanes):
    torch.manual_seed(0)
    plain, x = torch.randn(224, 37).to(dtype), torch.randn(101, 37)
    packed = PackedWeight(plain.clone(), library(dtype, lanes))
    whole = packed.multiply(x)
    torch.testing.assert_close(whole, x @ plain.float().T)
    for rows in range(1, 15):
        assert torch.equal(packed.multiply(x[:rows]), whole[:rows])
    ids = torch.randperm(len(plain))
    assert torch.equal(packed.lookup(ids), plain[ids])
    packed.unpack()
    assert torch.equal(packed.weight, plain)
    packed.repack()
    assert torch.equal(packed.multiply(x), whole)


def attend(library, queries, keys, values, table, widths, totals):
    columns = [torch.tensor(column) for column in (widths, totals, range(len(widths)))]
    addresses = [tensor.data_ptr() for tensor in (*columns, table)]
    sequences = kernels.Sequences(len(widths), *addresses, table.stride(0))
    out, (_, heads, dim) = torch.empty_like(queries), queries.shape
    shape = heads, keys.shape[1], dim, dim**-0.5
    library.call("attention", queries, queries.stride(0), keys, values, out, sequences, *shape)
    return out


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 4, 64), (9, 3, 64), (2, 1, 24)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_attention_equals_torchs_and_is_the_same_at_any_width(dtype, heads, kv_heads, dim):
    torch.manual_seed(0)
    widths, totals = [5, 1, 70, 1], [133, 1, 70, 64]
    keys, values = torch.randn(2, 600, kv_heads, dim).to(dtype)
    table = torch.randperm(600, dtype=torch.int32).view(4, 150)
    queries = torch.randn(sum(widths), heads, dim)
    run = functools.partial(attend, kernels.load(dtype))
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
    assert torch.equal(run(queries[2:3], keys, values, table, [1], [131]), out[2:3])


def test_without_a_compiler_it_says_so_and_leaves_the_work_to_torch(monkeypatch, caplog):
    monkeypatch.setenv("CC", "false")
    assert kernels.load.__wrapped__(torch.bfloat16) is None
    assert "Install a C compiler" in caplog.text
