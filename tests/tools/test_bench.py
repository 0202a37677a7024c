import asyncio
import json
import os
import signal
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestServer

from spectre.gateway.tools.bench import command as bench
from tests.tools.chat_server import ChatServer


@pytest.fixture
def log():
    return []


@pytest.fixture
async def serve(log):
    running = []

    async def start(name="gateway", **options):
        double = ChatServer(name, log, **options)
        running.append(server := TestServer(double.app))
        await server.start_server()
        double.url = str(server.make_url(""))
        return double

    yield start
    for server in running:
        await server.close()


@pytest.fixture
def run(tmp_path):
    async def run(*args, prompts=None, env=None, meanwhile=None):
        output = tmp_path / "result.json"
        if prompts:
            (tmp_path / "prompts").write_text("\n".join(prompts))
            args += ("--prompts", tmp_path / "prompts")
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "spectre.gateway", "bench", "--max-tokens", "13"),
            *("--json", output, *args),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | (env or {}),
        )
        if meanwhile:
            await meanwhile(process)
        out, err = await process.communicate()
        assert b"Traceback" not in err, err.decode()
        saved = json.loads(output.read_text()) if output.exists() else None
        return SimpleNamespace(
            code=process.returncode, out=out.decode(), err=err.decode(), json=saved
        )

    return run


def timed(log):
    return [request for request in log if request["max_tokens"] == 13]


async def test_drafts_on_against_off_with_the_built_in_prompts(serve, run, log):
    gateway = await serve(per_step=3, gateway=True)
    result = await run("--url", gateway.url + "/v1/")

    assert result.code == 0
    off, on = result.json["sides"]
    assert (off["name"], off["overall"]["tokens_per_step"]) == ("drafts off", 1)
    assert (on["name"], on["overall"]["tokens_per_step"]) == ("drafts on", 3)
    assert on["overall"]["tokens"] == off["overall"]["tokens"] == 12 * 13
    assert on["overall"]["against_baseline"]["identical"] == 12
    assert [group["answers"] for group in on["groups"].values()] == [2] * 6
    assert off["profile"] is None
    assert on["profile"] == {
        "steps": 48,
        "tokens_per_step": 3,
        "step_seconds": 0.25,
        "wait_seconds": 0.125,
        "draft_calls_per_step": 2,
        "draft_call_seconds": 0.5,
        "accepted_share": 0.5,
        "local_accepted_share": None,
    }
    steps = {"name": "spectre_target_steps_total", "labels": {"model": "m"}, "delta": 48}
    assert steps in on["counters"]
    assert "12/12" in result.out and "mean round" in result.out

    requests = timed(log)
    assert len({request["cache_salt"] for request in log}) == len(log)
    assert [r["prompt"] for r in requests[::2]] == [r["prompt"] for r in requests[1::2]]
    leaders = [request["off"] for request in requests[::2]]
    assert all(leaders[group] != leaders[group + 6] for group in range(6))
    assert requests[0]["prompt"] not in json.dumps(result.json) + result.out + result.err


async def test_the_baseline_keeps_the_targets_own_drafter_and_says_so(serve, run):
    gateway = await serve(per_step=3, gateway=True, local=1)
    result = await run("--url", gateway.url, prompts=["one"])
    off, on = result.json["sides"]
    assert (off["overall"]["tokens_per_step"], on["overall"]["tokens_per_step"]) == (2, 3)
    assert (on["profile"]["accepted_share"], on["profile"]["local_accepted_share"]) == (0.25, 0.5)
    assert "drafts off keeps that drafter, so the ratios are the gain over it" in result.out

    plain = await serve("plain")
    result = await run("--url", gateway.url, "--against", f"old={plain.url}", prompts=["one"])
    assert "old seems not to, so the ratios include that drafter's gain" in result.out
    assert "keeps that drafter" not in result.out


async def test_the_first_other_url_is_the_baseline_and_every_side_leads(serve, run, log):
    auto, stock, forced = [await serve(name) for name in ("auto", "stock", "forced")]
    result = await run(
        *("--url", f"auto={auto.url}", "--against", f"stock={stock.url}", "--against", forced.url),
        *("--repeats", "3", "--model", "big", "--temperature", "0.7"),
        *("--extra-body", '{"seed": 5, "min_tokens": 13}'),
        prompts=["one", "two"],
    )

    names = [side["name"] for side in result.json["sides"]]
    assert names == ["stock", "auto", forced.url.removeprefix("http://")]
    assert result.json["sides"][0]["overall"]["against_baseline"] is None
    assert result.json["sides"][2]["overall"]["against_baseline"]["pairs"] == 6
    assert Counter(r["server"] for r in timed(log)[::3]) == {"auto": 2, "stock": 2, "forced": 2}
    assert {(r["off"], r["model"], r["temperature"], r["seed"]) for r in log} == {
        (False, "big", 0.7, 5)
    }
    assert all(request["min_tokens"] == request["max_tokens"] for request in log)


async def test_warm_prefills_on_every_side_under_the_timed_salt(serve, run, log):
    a, b = await serve("a"), await serve("b")
    result = await run("--url", a.url, "--against", b.url, "--warm", prompts=["one", "two"])

    for prompt in ("one", "two"):
        requests = [request for request in log if request["prompt"] == prompt]
        assert [request["max_tokens"] for request in requests] == [4, 4, 13, 13]
        assert {request["server"] for request in requests[:2]} == {"a", "b"}
        assert len({request["cache_salt"] for request in requests}) == 1
    assert len({request["cache_salt"] for request in timed(log)}) == 2
    assert [side["overall"]["answers"] for side in result.json["sides"]] == [2, 2]


async def test_a_wave_is_in_flight_at_once_past_the_client_librarys_limit(serve, run, log):
    gateway = await serve()
    gateway.together = asyncio.Barrier(110)
    prompts = [f"together {n}" for n in range(110)] + ["alone"]
    result = await run("--url", gateway.url, "--concurrency", "110", prompts=prompts)

    assert result.code == 0
    assert [r["off"] for r in timed(log)] == [True] * 110 + [False] * 111 + [True]
    assert "the last wave has 1 of 110 streams" in result.json["warnings"]
    assert "unless it is a gateway" in result.out


async def test_failures_are_reported_and_left_out(serve, run):
    gateway = await serve(per_step=3)
    result = await run("--url", gateway.url, prompts=["huge", "refuse", "cut", "differ"])

    assert result.code == 1
    off, on = result.json["sides"]
    assert [failure["prompt"] for failure in off["failures"]] == ["line 2"]
    assert [failure["prompt"] for failure in on["failures"]] == ["line 2", "line 3"]
    assert on["overall"]["tokens"] == 26
    assert "1/2" in result.out
    assert "HTTP 400: too long\\x1b[2J" in result.out and "\x1b" not in result.out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_keeps_what_was_measured(serve, run, number):
    gateway = await serve()

    async def interrupt(process):
        await gateway.hanging.wait()
        process.send_signal(number)

    result = await run("--url", gateway.url, prompts=["one", "hang"], meanwhile=interrupt)

    assert result.code == 128 + number
    assert result.json["interrupted"]
    assert [side["overall"]["answers"] for side in result.json["sides"]] == [1, 1]
    assert "1/1" in result.out and "interrupted" in result.out


async def test_the_key_comes_from_the_environment_and_is_not_saved(serve, run):
    gateway = await serve(key="sesame")
    refused = await run("--url", gateway.url, prompts=["one"], env={"SPECTRE_API_KEY": ""})
    assert (refused.code, refused.json) == (1, None)
    assert "HTTP 401: Unauthorized" in refused.err

    result = await run("--url", gateway.url, prompts=["one"], env={"SPECTRE_API_KEY": "sesame\n"})
    assert result.code == 0
    assert "sesame" not in json.dumps(result.json) + result.out + result.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--against", "localhost:8000"], "expected a URL"),
        (["--against", "http://h:99999"], "expected a URL"),
        (["--against", "http://me:secret@h"], "SPECTRE_API_KEY"),
        (["--against", "a=http://h"], "same name"),
        (["--concurrency", "0"], "whole number"),
        (["--temperature", "nan"], "like 0.7"),
        (["--temperature", "0,7"], "like 0.7"),
        (["--extra-body", "{seed: 1}"], "not valid JSON"),
        (["--extra-body", "[]"], "JSON object"),
        (["--extra-body", '{"n": 2}'], "decides 'n'"),
        (["--extra-body", '{"max_tokens": 2}'], "--max-tokens"),
        (["--json", "absent/result.json"], "folder that exists"),
        (["--prompts", "absent"], "No such file"),
        (["--prompts", "mine", "--json", "mine"], "overwrite the prompts"),
    ],
)
def test_bad_arguments_are_named_before_any_request(args, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "_measure", lambda *_: pytest.fail("the run began"))
    (tmp_path / "mine").write_text("hello")
    with pytest.raises(SystemExit) as ending:
        sys.exit(bench.main(["--url", "a=http://h", *args]))
    assert ending.value.code in (1, 2)
    assert message in capsys.readouterr().err
