"""A target that speculates already. tests/engine/miniature/test_baseline.py has a real one."""

import json

import pytest

from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.engines.sglang_settings import local_speculation
from spectre.gateway.shadow import baseline, groups
from spectre.gateway.shadow.measures import TargetTimes
from spectre.gateway.shadow.prompt import read_prompt
from spectre.gateway.shadow.tap import Timing
from spectre.gateway.shadow.tokens import Sample
from tests.shadow.servers import ANSWER, TOKENS
from tests.shadow.test_live import front  # noqa: F401
from tests.shadow.test_offline import CHAT, REPLY, log, run  # noqa: F401

HEAD = {
    "speculative_algorithm": "EAGLE3",
    "speculative_num_steps": 3,
    "speculative_num_draft_tokens": 4,
}
AVERAGE = {"internal_states": [{"avg_spec_accept_length": 1.5}]}
COUNTS = {"spec_verify_ct": 8, "spec_num_correct_drafts": 12}
COUNTED = REPLY | {"sglext": {"spec_tokens_details": COUNTS}}


@pytest.fixture
async def target(servers):
    return await servers(**HEAD, **AVERAGE)


def baseline_in(figures):
    return figures["local_acceptance_length"], figures["local_basis"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, None),
        (AVERAGE | {"speculative_algorithm": "SPECTRE"}, None),
        (HEAD, (3, None)),
        (HEAD | {"internal_states": [{"avg_spec_accept_length": "2"}, 7]}, (3, None)),
        (HEAD | {"internal_states": [{"avg_spec_accept_length": 9.0}]}, (3, 4)),
        (HEAD | AVERAGE | {"speculative_algorithm": "NGRAM", "speculative_num_steps": 1}, (3, 1.5)),
    ],
)
def test_the_drafter_is_read_from_the_servers_settings(settings, expected):
    local = local_speculation(settings)
    assert (local and (local.length, local.acceptance_length)) == expected


@pytest.mark.parametrize(("length", "chance"), [(1, 0), (1.875, 0.5), (4, 1)])
def test_an_acceptance_length_gives_the_chance_for_each_token(length, chance):
    assert baseline.acceptance(length, 3) == chance


async def test_each_group_takes_its_own_answers_steps_or_says_that_it_does_not(front):  # noqa: F811
    front.target.per_step = 2
    await front.ask(stream=True, lora_path="streamed")
    await front.ask(lora_path="whole")
    front.target.reply = json.dumps(COUNTED).encode()
    await front.ask(lora_path="counted")
    pair = await front.replayed(3)
    assert {each["name"]: baseline_in(each) for each in pair["groups"]} == {
        "under 1k": (2.22, "stream_events"),
        "streamed": (2, "stream_events"),
        "whole": (1.5, "server_average"),
        "counted": (2.5, "step_counts"),
    }
    assert baseline_in(pair) == (2.22, "stream_events")
    profile = pair["profile"]
    assert (profile["local_length"], list(profile["widths"])) == (3, [1, 4, 8, 16])
    assert profile["local_acceptance"] == baseline.acceptance(40 / 18, 3)
    assert list(profile["step_ms"]) == ["4"]


async def test_events_with_more_tokens_than_a_step_can_have_are_not_steps(front):  # noqa: F811
    front.target.per_step = 5
    await front.ask(stream=True)
    assert baseline_in(await front.replayed(1)) == (1.5, "server_average")


def test_steps_that_were_timed_without_the_drafter_are_dropped():
    times = TargetTimes()
    times.observe(Timing(seconds=1), 10, 100)
    times.expect(LocalSpeculation("EAGLE", 3))
    assert not times.step_ms()
    times.observe(Timing(seconds=1, in_flight=2), 10, 40)
    assert times.step_ms() == {8: 25}


@pytest.mark.parametrize(
    ("body", "adapter"),
    [
        ({"model": "org/m:v1"}, ""),
        ({"model": "org/m:v1:sql", "lora_path": "other"}, "sql"),
        ({"model": "alias:sql"}, "sql"),
        ({"model": 7, "lora_path": ["sql"]}, "sql"),
        ({"lora_path": "\ud800"}, "?"),
    ],
)
def test_the_adapter_is_the_one_that_sglang_would_take(body, adapter):
    assert read_prompt("/v1/chat/completions", CHAT | body).adapter("org/m:v1") == adapter


def test_groups_are_bounded():
    found = groups.Groups()
    for number in range(100):
        found.add(Sample([0] * 512 * number, [1, 2], None, 0, f"a{number}"), 1)
    answers = {group.name: tally.answers for group, tally in found.tallies().items()}
    lengths = {"under 1k": 2, "1k to 8k": 14, "8k to 32k": 48, "32k and up": 36}
    assert answers == lengths | {f"a{number}": 1 for number in range(8)} | {"(others)": 92}


async def test_a_log_is_predicted_over_the_drafter(run, log, target, tail, tmp_path):  # noqa: F811
    strong = {"spec_tokens_details": COUNTS | {"spec_num_correct_drafts": 24}}
    records = [
        {"request": CHAT, "response": REPLY | {"sglext": strong}},
        {"request": CHAT | {"lora_path": "sql"}, "response": ANSWER},
    ]
    log.write_text("\n".join(map(json.dumps, records * (100 // TOKENS))))
    flags = "--target", target.url, "--drafter", tail.url, "--step-ms", 5000, "--profile", tmp_path
    status, text = await run("shadow", log, *flags)
    rows = {line.split()[3]: line.split()[-2:] for line in text.splitlines() if "adapter" in line}
    assert status == 0 and (rows["(none)"][0], rows["sql"][0]) == ("4.00", "1.50*")
    assert float(rows["(none)"][1][:-1]) < float(rows["sql"][1][:-1])
    assert "* The server's average since it started" in text
    # The stated time is a token's, and a step gives four.
    assert json.loads((tmp_path / "target--drafter.json").read_text())["step_ms"] == {"4": 20000}


async def test_no_baseline_means_no_prediction(run, log, servers, tail):  # noqa: F811
    log.write_text(json.dumps({"request": CHAT, "response": REPLY}))
    target = await servers(**HEAD)
    _, text = await run(
        "shadow", log, "--target", target.url, "--drafter", tail.url, "--step-ms", 9
    )
    assert text.splitlines()[1].split()[-2:] == ["unknown", "-"] and "too few steps" in text
