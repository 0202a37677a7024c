"""Every kind of request, mixed in one batch, against each stock engine without the plugin."""

import asyncio

import aiohttp
import pytest

from tests.engine.cases import SEVEN, ask, ending, roughly, sglang_cases, vllm_cases
from tests.engine.scripted import KINDS, Scripted

pytestmark = pytest.mark.timeout(1500)  # vLLM's kernels are interpreted on a CPU

CASES = {"sglang": sglang_cases(), "vllm": vllm_cases()}
each_case = pytest.mark.parametrize(
    ("each_pair", "name"),
    [
        pytest.param(kind, name, marks=[pytest.mark.vllm] * (kind == "vllm"))
        for kind, cases in CASES.items()
        for name in cases
    ],
    indirect=["each_pair"],
    scope="module",
)


async def ask_all(http, cases, headers=lambda name: None):
    answers = await asyncio.gather(*(ask(http, cases[name], headers(name)) for name in cases))
    return dict(zip(cases, answers, strict=True))


@pytest.fixture(scope="module")
def runs(each_pair):
    """For each drafter, and for "stock" and "untagged": its answers, and the drafter."""
    target, stock = each_pair
    own = CASES[target.kind]

    async def direct(engine):
        async with aiohttp.ClientSession(engine.url) as http:
            return await ask_all(http, own), None

    async def drafted(kind, cases, answers=None):
        async with Scripted(target.url, kind, answers) as drafter:
            result = await ask_all(drafter.http, cases, drafter.headers)
            await drafter.all_closed()
        return result, drafter

    async def run_all():
        running_on = {name: case.running_on() for name, case in own.items()}
        reference, (_, recorder) = await asyncio.gather(
            direct(stock), drafted("silent", running_on)
        )
        results = {"stock": reference, "untagged": await direct(target)}
        return results | {kind: await drafted(kind, own, recorder.answers) for kind in KINDS}

    return asyncio.run(run_all())


@pytest.mark.parametrize("kind", ["untagged", *KINDS])
@each_case
def test_answer_equals_the_stock_engines(runs, name, kind):
    assert runs[kind][0][name] == roughly(runs["stock"][0][name])


@each_case
def test_right_drafts_are_accepted(runs, each_pair, name):
    assert (runs["right"][1].accepted[name] > 0) == CASES[each_pair[0].kind][name].drafted


def test_wrong_drafts_are_verified_and_rejected(runs):
    drafter = runs["wrong"][1]
    assert drafter.verified["plain"] >= 15
    assert drafter.accepted["plain"] == drafter.accepted["logprobs"] == 0


def test_one_step_mixes_draft_lengths_and_requests_without_a_draft(runs):
    lengths = [{c.verified for c in verdict.commits} for verdict in runs["erratic"][1].steps]
    assert any(0 in step and len(step) > 2 for step in lengths)


def test_an_id_out_of_range_costs_only_the_link(runs):
    drafter = runs["erratic"][1]
    assert drafter.refusals
    assert all("out of the range" in str(error) for error in drafter.refusals)
    assert sum(drafter.accepted.values()) > 50


def test_the_cases_end_as_their_names_say(runs, each_pair):
    answers = runs["stock"][0]

    def end(name):
        return ending(answers[name]["choices"][0])

    named = {"sglang": 2, "vllm": None}[each_pair[0].kind]
    assert end("end-of-sequence") == end("end-before-stop") == ("stop", named)
    assert end("stop-string") == ("stop", " 8")
    assert end("two-stops") == ("stop", "7,")
    assert end("token-before-string") == ("stop", SEVEN)
    assert end("tool-call")[0] == "tool_calls"
    assert answers["end-of-sequence"]["usage"]["completion_tokens"] < 30
    assert answers["min-tokens"]["usage"]["completion_tokens"] >= 30
    assert "🦒" in answers["emoji"]["text"]
    for name in ("frequency-penalty", "presence-penalty", "repetition-penalty", "logit-bias"):
        assert not answers[name]["choices"][0]["text"].startswith(" 5, 6, 7, 8, 9, 10, 11")
