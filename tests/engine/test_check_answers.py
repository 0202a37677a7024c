"""`spectre check --answers` on a real engine in 16 bits, sound and broken in several ways."""

import asyncio
import re
import subprocess
import sys

import pytest

from spectre.gateway.cli import main
from spectre.gateway.tools.check.answers import cases
from tests.engine import broken_verifier
from tests.engine.miniature import models
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN, Engine

# Without a compiler the CPU platform takes torch's kernels, whose rounding depends on the width.
ROUNDING = {"CC": "false"}
NO_OVERLAP = "--disable-overlap-schedule"
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, sglang=None, transformers=None);"
    "from spectre.gateway.cli import main; sys.exit(main())"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("answers"))


@pytest.fixture(scope="module")
def servers(folder, new_log):
    model, flags = folder / "model", ("--dtype", "bfloat16", "--tool-call-parser", "qwen25")
    env = broken_verifier.environment(folder) | ROUNDING
    with (
        Engine(model, *flags, *PLUGIN, log=new_log("breakable"), env=env) as target,
        Engine(model, *flags, NO_OVERLAP, log=new_log("reference"), env=ROUNDING) as reference,
    ):
        yield target.wait(), reference.wait()


@pytest.fixture
def check(folder, servers, capsys):
    def check(*flags, fault=""):
        (folder / "fault").write_text(fault)
        try:
            status = main(["check", "--target", servers[0].url, "--answers", *flags])
        finally:
            (folder / "fault").write_text("")
        return status, capsys.readouterr().out

    return check


async def test_a_sound_target_passes_without_torch_and_another_link_hears_nothing(servers):
    command = [sys.executable, "-P", "-c", WITHOUT_TORCH, "check", "--answers"]
    command += ["--target", servers[0].url]
    async with Scripted(servers[0].url, "silent") as gateway:
        run = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "agree with those without drafts" in run.stdout and "not tested" not in run.stdout
    accepted, verified = map(int, re.search(r"(\d+) of (\d+) draft tokens", run.stdout).groups())
    assert 100 < accepted < verified
    assert not (gateway.refusals or gateway.reasons or gateway.steps)


def test_it_agrees_with_a_stock_reference(check, servers):
    status, text = check("--reference", servers[1].url)
    assert status == 0 and "agree with the reference's" in text, text
    assert "compared with the target only" not in text


@pytest.mark.parametrize(
    ("fault", "case", "said"),
    [
        ("biased", "a plain answer", "a plain answer, with wrong drafts"),
        ("lenient", "a plain answer", "its own logprobs do not rank first"),
        ("frozen-penalties", "frequency and presence penalties", "presence penalties, with"),
        ("accepts-samples", "sampling", "sampling, drafts changed"),
        ("wrong-noise", "sampling", "sampling, drafts changed"),
        ("drops-drafts", "max_tokens", "no draft was verified"),
    ],
)
def test_a_broken_verifier_fails(check, monkeypatch, fault, case, said):
    def only(every):
        return lambda *known: (each for each in every(*known) if each.name == case)

    monkeypatch.setattr(cases, "greedy", only(cases.greedy))
    monkeypatch.setattr(cases, "sampled", only(cases.sampled))
    status, text = check(fault=fault)
    assert status == 1 and "FAULT answers of target" in text and said in text, text
