"""The GPU report's checks, rehearsed on one pair of tiny engines."""

import os
from dataclasses import replace

import pytest
import pytest_asyncio

from benchmarks.gpu import client, exactness, host, servers, speed
from tests.engine.patience import Patience

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def patience(tmp_path_factory):
    return Patience(tmp_path_factory.mktemp("patience"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(patience, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in patience.environment(os.environ).items():
            patch.setenv(name, value)
        patch.setattr(host, "gpu_memory", lambda: None)
        async with servers.start_pair("bfloat16", 4096, tmp_path_factory.mktemp("logs")) as pair:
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
