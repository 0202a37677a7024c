"""The GPU report's checks, rehearsed on pairs of tiny engines."""

import contextlib
import os
from dataclasses import replace

import pytest
import pytest_asyncio

from benchmarks.gpu import (
    client,
    draft_kinds,
    exactness,
    host,
    link,
    sglang_pair,
    speed,
    stacked,
    vllm_parts,
)
from tests.engine.patience import Patience
from tests.engine.servers import need

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def patience(tmp_path_factory):
    return Patience(tmp_path_factory.mktemp("patience"))


@contextlib.asynccontextmanager
async def start_pair(patience, logs, start=sglang_pair.start_pair, dtype="bfloat16", **options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in patience.environment(os.environ).items():
            patch.setenv(name, value)
        patch.setattr(host, "gpu_memory", lambda: None)
        async with start(dtype, 4096, logs, **options) as pair:
            yield pair


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(patience, tmp_path_factory):
    async with start_pair(patience, tmp_path_factory.mktemp("logs")) as pair:
        yield pair


@pytest.fixture
def corrupt(pair, monkeypatch):
    """One token changes in each answer that comes through a gateway."""
    generate = client.Client.generate

    async def changed(self, url, *args, **sampling):
        answer = await generate(self, url, *args, **sampling)
        if url in pair.urls.values():
            return answer
        return replace(answer, tokens=[*answer.tokens[:-1], answer.tokens[-1] + 2])

    monkeypatch.setattr(client.Client, "generate", changed)


def verdicts(printed):
    return printed.count(" | right |"), printed.count("| caught |")


async def test_the_plugin_passes_and_the_controls_are_caught(pair, patience, capsys):
    pair.describe()
    with patience.for_all():
        passed, printed = await exactness.check(pair), capsys.readouterr().out
    assert passed, printed
    assert "| plugin | torch_native |" in printed
    assert verdicts(printed) == (5, 3)


async def test_the_scripted_tail_is_right_as_often_as_stated(pair, capsys):
    passed, printed = await speed.measure(pair, 2), capsys.readouterr().out
    assert passed, printed
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| drafts")]
    assert [row[speed.COLUMNS.index("Guesses right")] for row in rows] == ["76%", "76%"]


async def test_a_corrupt_token_fails_both(pair, corrupt, capsys):
    assert not await exactness.check(pair)
    assert capsys.readouterr().out.count("**wrong**") == 4
    assert not await speed.measure(pair, 1)
    assert "Wrong answers from: drafts" in capsys.readouterr().out


class TestOnTopOfAHead:
    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def pair(cls, patience, tmp_path_factory):
        async with start_pair(patience, tmp_path_factory.mktemp("logs"), head_requests=8) as pair:
            with patience.for_all():
                yield pair

    async def test_the_plugin_passes_with_each_kind_of_draft(self, pair, capsys):
        passed, printed = await draft_kinds.check(pair), capsys.readouterr().out
        assert passed, printed
        assert verdicts(printed) == (len(draft_kinds.CASES), 3)

    async def test_the_head_is_often_right_and_long_drafts_add_to_it(self, pair, capsys):
        passed, printed = await stacked.measure(pair, [4]), capsys.readouterr().out
        assert passed, printed
        rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| 4 |")]
        stock, untagged, drafted = (float(row[-1].split()[0]) for row in rows)
        assert 1.5 < stock < 4 < drafted
        assert untagged == pytest.approx(stock, rel=0.2)  # rounding may turn one of the head's ties

    async def test_a_corrupt_token_fails_both(self, pair, capsys, monkeypatch):
        generate = link.Drafter.generate

        async def changed(*args, **sampling):
            answer = await generate(*args, **sampling)
            return replace(answer, tokens=[*answer.tokens[:-1], answer.tokens[-1] + 2])

        monkeypatch.setattr(link.Drafter, "generate", changed)
        monkeypatch.setattr(draft_kinds, "CASES", {"right": draft_kinds.CASES["right"]})
        assert not await draft_kinds.check(pair)
        assert "**wrong**" in capsys.readouterr().out
        assert not await stacked.measure(pair, [1])
        assert f"Wrong answers from: {stacked.DRAFTED}" in capsys.readouterr().out


class TestOnVllm:
    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def pair(cls, patience, tmp_path_factory):
        need(host.why_no_vllm() is None, "vLLM")
        logs = tmp_path_factory.mktemp("logs")
        async with start_pair(patience, logs, vllm_parts.start_pair, "float32") as pair:
            with patience.for_all():
                yield pair

    async def test_the_plugin_passes_with_each_kind_of_draft(self, pair, capsys, monkeypatch):
        names = "right", "wrong", "erratic, with logprobs, top-p and penalties"
        monkeypatch.setattr(draft_kinds, "CASES", {name: draft_kinds.CASES[name] for name in names})
        pair.describe()
        passed = await draft_kinds.check(pair) and vllm_parts.is_as_deployed(pair)
        printed = capsys.readouterr().out
        assert passed, printed
        assert verdicts(printed) == (3, 3) and printed.count("| 6 of 6 |") == 3

    async def test_speed_is_rehearsed_with_drafts_and_no_time(self, pair, capsys):
        passed, printed = await speed.measure(pair, 1), capsys.readouterr().out
        assert passed, printed
        assert "No times" in printed and not any(column in printed for column in speed.TIMED)
        rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| drafts")]
        assert [float(row[-1].split()[0]) > 1.5 for row in rows] == [True, True]
