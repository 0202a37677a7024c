"""As on a GPU: overlap, a late device, a few padded widths, pages of 16. And sampled answers."""

import asyncio
from collections import Counter

import pytest

from tests.engine.miniature import sabotage
from tests.engine.miniature.checks import HardCases, fault_turns_speculation_off
from tests.engine.miniature.distribution import LEVEL, p_value
from tests.engine.miniature.traffic import request
from tests.engine.scripted import KINDS, Scripted

PROMPT, SAMPLES, LENGTH = [40, 41, 42], 600, 5
# Fair samples fall below this once in a million runs.
# A few tokens with about even chances, so that whole answers recur.
FEW = {"logit_bias": {str(token): 100 for token in range(60, 64)}}
SAMPLED = {
    "temperature": {"temperature": 1.5, **FEW},
    "top-k-and-top-p": {"temperature": 1.3, "top_k": 3, "top_p": 0.25},
    "min-p-and-penalty": {"temperature": 0.7, "min_p": 0.4, "frequency_penalty": 1.0},
}


@pytest.fixture(scope="module")
def engine(start):
    with start("--page-size", 16, "--enable-mixed-chunk", env=sabotage.AS_ON_A_GPU) as engine:
        yield engine.wait()


class TestHardCases(HardCases):
    soak_requests = 2000


async def test_steps_are_padded_to_the_narrowest_width_that_fits(engine, known):
    async with Scripted(engine.url, "erratic", known.script) as drafter:
        for name in list(known.bodies)[:9]:
            await known.replay(drafter, [name])
    assert drafter.hello.widths == (1, 3, 5, 8)
    assert {verdict.step.width for verdict in drafter.steps} == {1, 3, 5, 8}
    assert not engine.settings()["disable_overlap_schedule"]


def test_capacity_is_kept_and_changed_settings_are_logged(engine):
    settings = engine.settings()
    assert settings["max_total_num_tokens"] == 2048
    assert settings["internal_states"][0]["effective_max_running_requests_per_dp"] == 128
    assert "SPECTRE sets --enable-mixed-chunk to False" in engine.output()


def batch(params):
    return request([PROMPT] * SAMPLES, LENGTH, ignore_eos=True, **params)


async def sample(engine, name, params, stock_answers):
    """Drafts are the likeliest answers, as a good drafter's would be."""
    likeliest = [list(answer) for answer, _ in Counter(map(tuple, stock_answers)).most_common()]
    async with Scripted(engine.url, "right", {(name, tuple(PROMPT)): likeliest}) as drafter:
        answers = await drafter.generate(name, batch(params))
    assert SAMPLES / 2 < drafter.accepted[name] < 0.9 * drafter.verified[name]
    return [answer["output_ids"] for answer in answers]


@pytest.fixture(scope="module")
def stock_samples(reference):
    return {
        name: [answer["output_ids"] for answer in reference.wait().post("/generate", batch(params))]
        for name, params in SAMPLED.items()
    }


@pytest.mark.parametrize("name", SAMPLED)
async def test_sampled_answers_have_the_stock_distribution(engine, stock_samples, name):
    ours = await sample(engine, name, SAMPLED[name], stock_samples[name])
    assert p_value(ours, stock_samples[name]) > LEVEL


async def test_a_biased_verifier_fails_that_test(engine, stock_samples):
    theirs = stock_samples["temperature"]
    ours = []
    for _ in range(3):  # one batch now and then falls just short of the level
        ours += await sample(engine, "biased", SAMPLED["temperature"], theirs)
    assert p_value(ours, theirs) < LEVEL


async def test_a_seed_fixes_the_answers_whatever_is_drafted(engine):
    def body(seed):
        return request(PROMPT, 24, temperature=0.9, top_k=20, sampling_seed=seed, n=3)

    async def answers(drafter):
        replies = await asyncio.gather(*(drafter.generate(f"s{i}", body(i)) for i in range(3)))
        await drafter.all_closed()
        return [tuple(sample["output_ids"]) for reply in replies for sample in reply]

    async with Scripted(engine.url, "silent") as recorder:
        plain = await answers(recorder)
    assert len(set(plain)) == 9
    for kind in KINDS:
        async with Scripted(engine.url, kind, recorder.answers) as drafter:
            assert await answers(drafter) == plain
        assert kind == "wrong" or sum(drafter.accepted.values()) > 20


async def test_a_fault_while_planning_a_step_ends_speculation(engine, known):
    await fault_turns_speculation_off(engine, known, "plan")
