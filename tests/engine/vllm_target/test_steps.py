"""One engine with little KV, async scheduling, padded steps, LoRA and parsers."""

import json
import random

import aiohttp
import pytest
import torch

from spectre.engine_patches.protocol import NOISE_SUFFIX, TAG_HEADER, Sampling
from spectre.engine_patches.sglang_tail.choices import Draw, choose
from tests.engine.cases import STREAMED, TOOL, Case, ask, chat, roughly, seen
from tests.engine.miniature.checks import Ahead, Once, Saboteur, branch_follows_its_rollback_at_once
from tests.engine.miniature.traffic import prompt
from tests.engine.scripted import KINDS, Scripted
from tests.engine.vllm_target.traffic import CONTEXT, Known, request

THINKING_ENDS = 262
BLOCKS = 12  # of 32 tokens: too few for the mixed requests


@pytest.fixture(scope="module")
def engine(start, features):

    with start(*features, "--num-gpu-blocks-override", BLOCKS) as engine:
        yield engine.wait()


@pytest.fixture(scope="module")
def long(reference):
    return Known(reference, {"r": request(prompt(random.Random(5), 9), 60, ignore_eos=True)})


def lags(engine):
    """Of the plans since the last call: the width of the step that was in flight, or 0."""
    engine.lags.touch()
    found = set(map(int, engine.lags.read_text().split()))
    engine.lags.write_text("")
    return found


@pytest.mark.parametrize("kind", KINDS)
async def test_mixed_requests_with_chunks_and_preemptions(engine, known, kind):
    async with Scripted(engine.url, kind, known.script) as drafter:
        await known.replay(drafter)
    assert sum(drafter.verified.values()) > 30
    assert (sum(drafter.accepted.values()) > 20) == (kind != "wrong")
    if kind == "right":
        assert "retracted" in drafter.reasons
        assert all(drafter.accepted[name] for name in known.cases if len(known.ids(name)) > 20)


async def test_mixed_requests_with_drafts_that_are_never_waited_for(engine, known):
    async with Ahead(engine.url, "right", known.script) as drafter:
        await known.replay(drafter)
    assert 0 < sum(drafter.accepted.values()) < sum(drafter.verified.values())


async def test_drafts_are_lined_up_behind_a_step_in_flight(engine, long):
    lags(engine)
    async with Once(engine.url, long.script, mistake=40) as drafter:
        await long.replay(drafter)
    steps = [(each.commits[0], each.step.width) for each in drafter.steps]
    drafted = [(commit, width) for commit, width in steps if commit.verified]
    # Five tokens take a step of width 8, whose padding is neither verified nor accepted.
    assert {(commit.verified, width) for commit, width in drafted} == {(5, 8)}
    assert [len(commit.tokens) for commit, _ in drafted] == [6] * 6 + [4]
    assert steps[-1][1] == 1 and 8 in lags(engine)


async def test_a_branch_is_taken_behind_the_step_that_rolls_back_to_it(engine, long):
    lags(engine)
    await branch_follows_its_rollback_at_once(engine, long)
    assert 8 in lags(engine)


async def test_a_wait_follows_the_step_in_flight(engine, long):
    lags(engine)
    async with Scripted(engine.url, "right", long.script) as drafter:
        await long.replay(drafter)
    assert lags(engine) == {0}
    assert all(verdict.commits[0].verified for verdict in drafter.steps[:-1])


async def test_steps_without_drafts_have_one_row_for_each_request(engine, long):
    before = engine.metric("vllm:spec_decode_num_draft_tokens_total")
    async with Scripted(engine.url, "silent") as drafter:
        await long.replay(drafter)
    assert drafter.hello.widths == (1, 3, 5, 8)
    assert {(each.step.width, each.step.rows) for each in drafter.steps} == {(1, 1)}
    assert engine.metric("vllm:spec_decode_num_draft_tokens_total") == before


async def test_the_context_limit_inside_a_run(engine, reference):
    for room in (12, 13):
        ids = prompt(random.Random(room), CONTEXT - room)
        known = Known(reference, {"r": request(ids, None, ignore_eos=True)})
        overlong = {key: [answer + [1] * 8] for key, (answer,) in known.script.items()}
        async with Scripted(engine.url, "right", overlong) as drafter:
            await known.replay(drafter)
        assert drafter.accepted["r"]


async def test_a_speculated_answer_is_a_sound_prefix(engine, reference, long):
    """KV of rejected drafts lies next to what gets cached."""
    salt = {"cache_salt": "sound"}
    ids = long.cases["r"].body["prompt"]
    first = Known(reference, {"r": request(ids, 60, ignore_eos=True, **salt)})
    second = Known(reference, {"next": request([*ids, *first.ids("r"), 5], 8, logprobs=1, **salt)})
    async with Scripted(engine.url, "erratic", first.script | second.script) as drafter:
        await first.replay(drafter)
        before = engine.metric("vllm:prefix_cache_hits_total")
        await second.replay(drafter)
    assert 0 < drafter.accepted["r"] < drafter.verified["r"]
    assert engine.metric("vllm:prefix_cache_hits_total") - before == 64


async def test_an_adapter_beside_the_base_model(engine, reference):
    ids = prompt(random.Random(3), 12)
    cases = {name: request(ids, 20, model=name, ignore_eos=True) for name in ("model", "adapter")}
    known = Known(reference, cases)
    assert known.ids("model") != known.ids("adapter")
    async with Scripted(engine.url, "right", known.script) as drafter:
        await known.replay(drafter)
    assert min(drafter.accepted[name] for name in cases) > 10


async def test_a_client_that_hangs_up_closes_its_sequence(engine, long):
    body = long.cases["r"].body | {"stream": True, "max_tokens": 240}
    async with Scripted(engine.url, "wrong", long.script) as drafter:
        for _ in range(18):  # more than there are slots
            post = drafter.http.post("/v1/completions", json=body, headers=drafter.headers("r"))
            async with post as response:
                await response.content.readany()
                response.close()
        await drafter.all_closed()
        await long.replay(drafter)
    assert drafter.reasons == ["abort"] * 18 + ["length"]


async def test_a_client_cannot_tag_its_own_request(engine, long):
    async with Scripted(engine.url, "silent") as drafter:
        forged = {"vllm_xargs": {"__spectre__": drafter.headers("forged")[TAG_HEADER]}}
        await ask(drafter.http, request([1, 2], 4, **forged))
        await ask(drafter.http, request([1, 2], 4, **forged), drafter.headers("real"))
        await drafter.all_closed()
    assert [name for name, _ in drafter.answers] == ["real"]


async def test_only_a_seed_that_the_plugin_chose_is_told_to_a_gateway(engine, reference):
    ids, sampled = [1, 2, 3], {"temperature": 1.0, "top_k": 1 << 60, "ignore_eos": True}
    asked = {
        f"free{NOISE_SUFFIX}": sampled | {"n": 2},
        f"seeded{NOISE_SUFFIX}": sampled | {"seed": 7},
        f"greedy{NOISE_SUFFIX}": {},
        "for a stock tail": sampled,
    }
    async with Scripted(engine.url, "silent") as drafter:
        for name, settings in asked.items():
            await ask(drafter.http, request(ids, 8, **settings), drafter.headers(name))
        await drafter.all_closed()
    told, *others = (drafter.samplings[name] for name in asked)
    assert [each.shares_noise for (each,) in others] == [False] * 3
    free, positions = zip(*(each.vllm_noise for each in told), strict=True)
    assert positions == (len(ids) - 1,) * 2
    # Each sample is stock vLLM's for the seed that was told.
    seeded = Known(reference, {key: request(ids, 8, **sampled, seed=key) for key in free})
    answers = drafter.answers[f"free{NOISE_SUFFIX}", tuple(ids)]
    assert sorted(answers) == sorted(map(seeded.ids, free)) and answers[0] != answers[1]


def test_a_tail_makes_vllms_draws_from_its_logprobs_beside_other_rows(reference):
    ids, count, seed = [1, 2, 3], 24, (5 << 40) + 7
    settings = {"temperature": 1.5, "top_k": 8}
    more = {"seed": seed, "logprobs": 10, "return_tokens_as_token_ids": True, "ignore_eos": True}
    body = request(ids, count, **settings, **more).body
    (answer,) = reference.wait().post("/v1/completions", body)["choices"]
    rows = [sorted(top.items(), key=lambda e: -e[1]) for top in answer["logprobs"]["top_logprobs"]]
    tokens = torch.tensor([[int(name.partition(":")[2]) for name, _ in row] for row in rows])
    logprobs = torch.tensor([[logprob for _, logprob in row] for row in rows])
    theirs, ours = (
        [Draw.of(Sampling(**settings, **noise), at) for at in range(count)]
        for noise in ({"vllm_noise": (seed, len(ids) - 1)}, {"noise_key": seed})
    )
    drawn = [
        each.token for each in choose(tokens.repeat(2, 1), logprobs.repeat(2, 1), theirs + ours)
    ]
    assert drawn[:count] == answer["token_ids"] != tokens[:, 0].tolist()
    assert drawn[count:] == [each.token for each in choose(tokens, logprobs, ours)]


async def test_parsers_get_one_token_at_a_time(engine, reference):
    """The model is made to write reasoning, text and a call, mostly one byte a token."""
    call = json.dumps({"name": "add_person", "arguments": {"name": "Ann"}})
    text = f"<think>Hm.</think>Yes.<tool_call>{call}</tool_call>"
    case = chat("Hi", tools=[TOOL | {"function": {"name": "add_person"}}], max_tokens=120)
    case.body |= {"structured_outputs": {"choice": [text]}, "logprobs": True, **STREAMED}

    async def events(drafter):
        post = drafter.http.post(case.path, json=case.body, headers=drafter.headers("r"))
        async with post as response:
            lines = (await response.text()).splitlines()
        await drafter.all_closed()
        return [seen(json.loads(line[6:])) for line in lines if line.startswith("data: {")]

    async with Scripted(engine.url, "silent") as recorder:
        plain = await events(recorder)
    async with Scripted(engine.url, "right", recorder.answers) as drafter:
        assert await events(drafter) == roughly(plain)
    assert drafter.accepted["r"] > 50
    deltas = [choice["delta"] for event in plain for choice in event["choices"]]
    assert {"reasoning", "content", "tool_calls"} <= {key for each in deltas for key in each}
    async with (
        aiohttp.ClientSession(reference.url) as http,
        Scripted(engine.url, "right", recorder.answers) as drafter,
    ):
        assert await ask(drafter.http, case, drafter.headers("r")) == roughly(await ask(http, case))


async def test_a_thinking_budget_ends_inside_a_run(engine, reference):
    case = chat("<think>", thinking_token_budget=10, ignore_eos=True, return_token_ids=True)
    async with aiohttp.ClientSession(reference.url) as http:
        expected = await ask(http, case)
    ids = expected["choices"][0]["token_ids"]
    assert THINKING_ENDS in ids[8:12]
    # The draft goes on thinking.
    script = {("r", tuple(expected["prompt_token_ids"])): [[t - (t == THINKING_ENDS) for t in ids]]}
    async with Scripted(engine.url, "right", script) as drafter:
        assert await ask(drafter.http, case, drafter.headers("r")) == expected
    assert drafter.accepted["r"] > 3


async def test_the_route_for_token_ids_gets_drafts(engine, long):
    params = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    body = {"token_ids": long.cases["r"].body["prompt"], "sampling_params": params}
    async with Scripted(engine.url, "right", long.script) as drafter:
        answer = await ask(drafter.http, Case("/inference/v1/generate", body), drafter.headers("r"))
        await drafter.all_closed()
    assert answer["choices"][0]["token_ids"] == long.ids("r") and drafter.accepted["r"] > 30


async def test_beam_search_with_an_allowlist(engine, reference):
    """vLLM refuses it under its own speculation."""
    body = request([1, 2, 3], 3, use_beam_search=True, n=2, allowed_token_ids=[60, 61, 62]).body
    answers = (seen(each.post("/v1/completions", body)) for each in (engine, reference))
    assert next(answers) == roughly(next(answers))


async def test_a_fault_turns_speculation_off_and_requests_finish(engine, known):
    """For good, so this is the last test."""
    async with Saboteur(engine.url, known.script, "plan") as drafter:
        await known.replay(drafter)
        drafted = engine.metric("vllm:spec_decode_num_draft_tokens_total")
        await known.replay(drafter, ["r0"])
    assert {error.code for error in drafter.refusals} == {"disabled"}
    assert "ZeroDivisionError" in str(drafter.refusals[0])
    assert engine.metric("vllm:spec_decode_num_draft_tokens_total") == drafted
    assert engine.metric("spectre_plugin_faults_total") == 1
