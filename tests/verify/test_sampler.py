"""The sparse penalties, `min_tokens` and bias against their dense definitions."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from engine_patches.verify.layout import Layout
from engine_patches.verify.line_up import Chains
from engine_patches.verify.sampler import Sampler
from engine_patches.verify.settings import Settings, SettingsTable

VOCAB_SIZE, SLOTS, WIDTH = 40, 24, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def dense(row, settings, before):
    row, (frequency, presence, repetition) = row.clone(), settings.penalties
    for token, count in Counter(before).items():
        value = row[token] - (count * frequency + presence)
        row[token] = value * repetition if value < 0 else value / repetition
    if len(before) < settings.min_tokens:
        row[[token for token in settings.stop_tokens if token < VOCAB_SIZE]] = -torch.inf
    for token, bias in settings.logit_bias.items():
        row[token] += bias
    return row


def any_settings(rand):
    return Settings(
        seed=0,
        penalties=rand.choice([(0, 0, 1), (0.5, 0.25, 2), (-0.25, 0, 1), (0, 0, 1.5)]),
        min_tokens=rand.choice([0, 7]),
        stop_tokens={0, 5, VOCAB_SIZE + 1},
        logit_bias=rand.choice([{}, {0: 1.5, 7: -2.0}]),
    )


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_every_row_counts_the_answer_and_the_draft_before_it(seed, padded):
    rand, table = random.Random(seed), SettingsTable(SLOTS, VOCAB_SIZE, DEVICE)
    torch.manual_seed(seed)
    settings, outputs, longest_run = {}, {}, 0
    for _ in range(40):
        slot = rand.randrange(SLOTS)
        settings[slot] = any_settings(rand)
        outputs[slot] = [rand.randrange(VOCAB_SIZE) for _ in range(rand.choice([0, 0, 9]))]
        table.begin(slot, settings[slot], outputs[slot])
        slots = rand.sample(sorted(settings), len(settings))
        lengths = np.array([rand.randint(1, WIDTH) for _ in slots])
        layout = Layout.padded_to(WIDTH, len(slots), DEVICE) if padded else Layout(lengths, DEVICE)
        tokens = torch.randint(6, (len(slots), layout.width), device=DEVICE)
        chains = Chains(tokens, torch.tensor(lengths, device=DEVICE).int())
        logits = torch.randn(layout.rows, VOCAB_SIZE, device=DEVICE)
        logits[layout.grid()[:, :-1], tokens[:, 1:]] += 4  # so that drafts are often accepted
        given = logits.clone()
        positions = torch.tensor([len(outputs[slot]) for slot in slots], device=DEVICE)
        sampler = Sampler(table.upload(np.array(slots)), table.counts, layout, positions)

        sampler.adjust(logits, chains)
        accepted = sampler.draw(logits, chains)
        for index, slot in enumerate(slots):
            for depth, row in enumerate(layout.grid()[index, : lengths[index]]):
                before = outputs[slot] + tokens[index, 1 : depth + 1].tolist()
                torch.testing.assert_close(logits[row], dense(given[row], settings[slot], before))
            outputs[slot] += accepted.tokens[index, : accepted.counts[index]].tolist()
        longest_run = max(longest_run, int(accepted.counts.max()))
    assert longest_run == WIDTH


def test_penalties_touch_no_more_logits_than_the_answers_have_different_tokens():
    table, layout = SettingsTable(1, 50_000, "cpu"), Layout.padded_to(1, 1, "cpu")
    table.begin(0, Settings(0, penalties=(0, 0, 1.1)), [])
    sampler = Sampler(table.upload(np.array([0])), table.counts, layout, torch.tensor([0]))
    chains = Chains(torch.tensor([[0]]), layout.full_lengths)
    for step in range(200):
        sampler.draw(torch.eye(3, 50_000)[step % 3, None], chains)
    logits = torch.zeros(1, 50_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        sampler.adjust(logits, chains)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100
