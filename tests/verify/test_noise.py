"""The draws have the right distribution. Each statistical test is also shown a fault to catch."""

import math

import pytest
import torch

from engine_patches.verify import Batch, host_noise, noise, reference, verify
from tests.verify.cases import DEVICE, GPU

SIGNIFICANCE = 1e-4
WORD = 2**32 - 1


def chi_square_p(observed, probabilities):
    expected = probabilities.double() * observed.sum()
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((observed.numel() - 1) / 2), statistic / 2))


def draw(logits, temperature, seeds, positions, device="cpu"):
    count = len(seeds)
    rows = torch.arange(count, dtype=torch.int32)
    fields = (rows.long(), rows, torch.ones_like(rows), torch.full((count,), temperature))
    batch = Batch(*(field.to(device) for field in (*fields, seeds, positions)), width=1)
    return verify(logits.to(device).expand(count, -1), batch).tokens[:, 0].cpu()


def draw_many(logits, temperature, seeds, positions):
    """A CPU goes row by row, which is too slow here. Other tests hold it to the reference."""
    if GPU:
        return draw(logits, temperature, seeds, positions, DEVICE)
    temperatures = torch.full((len(seeds),), temperature)
    return reference.sample(logits.expand(len(seeds), -1), temperatures, seeds, positions, None)


def keep_top_bits(monkeypatch, bits):
    mask = WORD ^ (WORD >> bits)
    for module in (noise, host_noise):

        def coarse(left, right, key, philox=module.philox):
            first, second = philox(left, right, key)
            return first & mask, second

        monkeypatch.setattr(module, "philox", coarse)


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # Random123's known answers for philox2x32-10
        ((0, 0, 0), (0xFF1DAE59, 0x6CD10DF2)),
        ((WORD, WORD, WORD), (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_the_hash_is_philox(words, expected):
    assert tuple(map(int, noise.philox(*map(torch.tensor, words)))) == expected
    assert host_noise.philox(*words) == expected


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (-1, 5), (2**62 + 3, 2**31 + 1)])
def test_plain_python_has_the_same_noise(seed, position):
    key = host_noise.row_key(seed, position)
    expected = reference.gumbel(torch.tensor([seed]), torch.tensor([position]), 2048)[0]
    for token, gumbel in enumerate(expected.tolist()):
        shortest, leader = host_noise.shortest_wait(key, token // noise.GROUP)
        wait = shortest + (token != leader) * host_noise.further_wait(key, token)
        assert -math.log(wait) == pytest.approx(gumbel, abs=1e-5)


def test_seeded_answers_stay_the_same_between_releases():
    seeds, positions = torch.tensor([0, 1, -1, 2**40]), torch.tensor([0, 0, 7, 1000])
    assert draw(torch.zeros(1000), 1.0, seeds, positions).tolist() == [673, 685, 403, 31]


def softmax_p(by, temperature=0.7):
    logits = torch.randn(32, generator=torch.Generator().manual_seed(0))
    counting, fixed = torch.arange(80_000), torch.full((80_000,), 3)
    keys = {
        "seed": (counting, fixed),
        "high": (counting << 32, fixed),
        "position": (fixed, counting),
    }
    observed = draw_many(logits, temperature, *keys[by]).bincount(minlength=32)
    return chi_square_p(observed, torch.softmax(logits / 0.7, 0))


@pytest.mark.parametrize("by", ["seed", "high", "position"])
def test_draws_follow_the_softmax(by):
    assert softmax_p(by) > SIGNIFICANCE


def test_a_temperature_that_is_5_percent_off_is_caught():
    assert softmax_p("seed", temperature=0.735) < SIGNIFICANCE


def pairs_p(first, second):
    """Whether two series of noise are independent and Gumbel, over an 8 by 8 grid of quantiles."""
    x, y = (
        (series.flatten().neg().exp().neg().exp() * 8).long().clamp(max=7)
        for series in (first, second)
    )
    return chi_square_p((8 * x + y).bincount(minlength=64), torch.full((64,), 1 / 64))


def neighbours_p(seed_step=0, position_step=0, token_step=0):
    seeds, positions = torch.arange(0, 4000, 2), torch.arange(0, 4000, 2) % 64
    first = reference.gumbel(seeds, positions, 64)
    second = reference.gumbel(seeds + seed_step, positions + position_step, 64)
    tokens = torch.arange(64)
    tokens = tokens[tokens & token_step == 0]
    return pairs_p(first[:, tokens], second[:, tokens + token_step])


@pytest.mark.parametrize(
    "steps", [(1, 0, 0), (1 << 32, 0, 0), (0, 1, 0), (1, -1, 0), (0, 0, 1), (0, 0, 8), (0, 0, 16)]
)
def test_neighbouring_seeds_positions_and_tokens_are_independent(steps):
    assert neighbours_p(*steps) > SIGNIFICANCE


def test_a_weak_hash_is_caught(monkeypatch):
    monkeypatch.setattr(noise, "ROUNDS", 2)
    assert neighbours_p(token_step=1) < SIGNIFICANCE


def improbable_tokens_p(device="cpu"):
    """One likely token, and 256k others that share a fifth of the mass."""
    logits = torch.zeros(2**18)
    logits[0] = math.log(4 * (2**18 - 1))
    chunks = torch.arange(600).split(20)
    draws = torch.cat([draw(logits, 1.0, seeds, seeds * 0, device) for seeds in chunks])
    return chi_square_p((draws > 0).long().bincount(minlength=2), torch.tensor([0.8, 0.2]))


def test_improbable_tokens_get_their_share():
    assert improbable_tokens_p(DEVICE) > SIGNIFICANCE


def test_a_coarse_uniform_is_caught(monkeypatch):
    keep_top_bits(monkeypatch, 12)
    assert improbable_tokens_p() < SIGNIFICANCE


@pytest.mark.parametrize("token_bits", [0, WORD])
def test_the_tails_are_finite_precise_and_under_the_ceiling(monkeypatch, token_bits):
    sweep = torch.logspace(0, 32, 5000, base=2, dtype=torch.float64).long() - 1
    bits = torch.cat([sweep, WORD - sweep])[None, :, None]
    answers = iter([(bits, bits * 0), (torch.full((1, 1, noise.GROUP), token_bits), None)])
    monkeypatch.setattr(noise, "philox", lambda *_: next(answers))
    uniform, leader = noise.leaders((None, None), bits)
    gumbel = noise.gumbel((None, None), bits, uniform, leader)

    assert ((uniform > 0) & (uniform < 1)).all()
    assert gumbel.isfinite().all()
    assert (gumbel < noise.ceiling(uniform)).all()
    exact = -torch.log(-torch.log1p(-(bits.double() + 0.5) / 2**32) / noise.GROUP)
    assert (gumbel[..., :1] - exact)[bits < 0.99 * WORD].abs().max() < 1e-5
