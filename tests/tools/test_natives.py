import asyncio
import json
import statistics
import sys
from itertools import islice

import pytest
from aiohttp.test_utils import TestServer

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import command as bench
from spectre.gateway.tools.bench import native_load
from spectre.gateway.tools.bench.mixed import load_figures
from spectre.gateway.tools.bench.trials import Side
from spectre.gateway.tools.stream import Answer, Arrival
from tests.tools.chat_server import ChatServer


@pytest.mark.parametrize("load", [0.1, 0.25, 0.75, 1])
def test_the_pauses_leave_the_tail_busy_for_the_share(load):
    pauses = list(islice(native_load.pauses(load, 2, "seed"), 2000))
    assert 2 / (2 + statistics.fmean(pauses)) == pytest.approx(load, rel=0.03)
    assert pauses == list(islice(native_load.pauses(load, 2, "seed"), 2000))


def test_each_load_is_compared_with_the_baselines_same_load():
    def side(*windows):
        made = Side("side", Endpoint(""))
        for load, first, last in windows:
            answer = Answer((Arrival(first, 1, ""), Arrival(last, 11, "")), 0, stepwise=True)
            made.windows.append(native_load.LoadWindow(load, 10, [answer]))
        return made

    ours = side((0.25, 1, 3), (0.25, 2, 5), (1, 1, 11))
    baseline = side((0.25, 1, 3), (0.25, 2, 4), (1, 1, 2))
    quarter, whole = (f.native for f in load_figures(ours, baseline))
    assert (quarter.decode_rate, quarter.decode_rate_kept, quarter.busy_share) == (4, 0.8, 0.4)
    assert (quarter.first_token_p50_seconds, quarter.first_token_p99_seconds) == (1, 2)
    assert whole.decode_rate_kept == 0.1


async def test_the_answer_that_is_open_at_the_end_counts(monkeypatch):
    monkeypatch.setattr(native_load, "QUESTION", "together")
    double = ChatServer("tail", [])
    double.together = asyncio.Barrier(2)
    async with TestServer(double.app) as server, stream.client() as session:
        user = native_load.NativeUser("small", Endpoint(str(server.make_url(""))))
        async with user.at_work(session, user.server, 1, "seed") as window:
            while not double.log:
                await asyncio.sleep(0.01)
            release = asyncio.create_task(double.together.wait())
        await release
    assert [answer.tokens for answer in window.answers] == [native_load.TOKENS]


async def test_a_sweep_reports_both_sides_and_the_user_goes_through_the_gateway(tmp_path):
    log, output = [], tmp_path / "result.json"
    stock, gateway = ChatServer("stock", log), ChatServer("gateway", log, 3, gateway=True)
    async with TestServer(stock.app) as baseline, TestServer(gateway.app) as measured:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "spectre.gateway", "bench", "--per-group", "1"),
            *("--url", str(measured.make_url("")), "--against", str(baseline.make_url(""))),
            *("--native", "small", "--native-load", "0,100%", "--json", output),
            stdout=asyncio.subprocess.PIPE,
        )
        out, _ = await process.communicate()
    assert process.returncode == 0 and b"With a native user" in out
    assert {entry["server"] for entry in log if entry.get("model") == "small"} == {"gateway"}
    idle, busy = json.loads(output.read_text())["sides"][1]["native_loads"]
    assert (idle["load"], idle["native"]["answers"], busy["load"]) == (0, 0, 1)
    assert busy["native"]["answers"] >= 6 and busy["native"]["decode_rate_kept"]
    assert idle["target"]["against_baseline"]["pairs"] == busy["target"]["answers"] == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--native-load", "25"], "needs --native"),
        (["--native", "m", "--native-load", "0.25"], "whole percentages"),
        (["--native", "m", "--native-load", "101"], "whole percentages"),
    ],
)
def test_wrong_flags(capsys, words, message):
    with pytest.raises(SystemExit):
        bench.main(["--url", "http://127.0.0.1:1", *words])
    assert message in capsys.readouterr().err
