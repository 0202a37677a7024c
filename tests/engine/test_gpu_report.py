"""The GPU report's checks, rehearsed on pairs of tiny engines."""

import contextlib
import os
from dataclasses import replace

import pytest
import pytest_asyncio

from benchmarks.gpu import client, exactness, host, link, servers, speed, stacked
from tests.engine.patience import Patience

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def patience(tmp_path_factory):
    return Patience(tmp_path_factory.mktemp("patience"))


@contextlib.asynccontextmanager
async def start_pair(patience, logs, **options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in patience.environment(os.environ).items():
            patch.setenv(name, value)
        patch.setattr(host, "gpu_memory", lambda: None)
        async with servers.start_pair("bfloat16", 4096, logs, **options) as pair:
            yield pair


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(patience, tmp_path_factory):
    async with start_pair(patience, tmp_path_factory.mktemp("logs")) as pair:
        yield pair


@pytest.fixture
def corrupt(pair, monkeypatch):
    """One token changes in each answer that comes through a gateway."""
    generate = client.generate

    async def changed(session, url, *args, **sampling):
        answer = await generate(session, url, *args, **sampling)
        if url in pair.urls.values():
            return answer
        return replace(answer, tokens=[*answer.tokens[:-1], answer.tokens[-1] + 2])

    monkeypatch.setattr(client, "generate", changed)


async def test_the_plugin_passes_and_the_controls_are_caught(pair, patience, capsys):
    pair.describe()
    with patience.for_all():
        passed, printed = await exactness.check(pair), capsys.readouterr().out
    assert passed, printed
    assert "| plugin | torch_native |" in printed
    assert (printed.count("| right |"), printed.count("| caught |")) == (5, 3)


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
        passed, printed = await stacked.check(pair), capsys.readouterr().out
        assert passed, printed
        assert (printed.count(" | right |"), printed.count("| caught |")) == (len(stacked.CASES), 3)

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
        monkeypatch.setattr(stacked, "CASES", {"right": stacked.CASES["right"]})
        assert not await stacked.check(pair)
        assert "**wrong**" in capsys.readouterr().out
        assert not await stacked.measure(pair, [1])
        assert f"Wrong answers from: {stacked.DRAFTED}" in capsys.readouterr().out
