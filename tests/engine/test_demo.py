"""`spectre demo` from start to end, on real engines."""

import os
import re

import pytest

from tests.engine.patience import Patience
from tests.engine.servers import vllm_program
from tests.tools.demo_process import Demo

pytestmark = pytest.mark.engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(tmp_path, *more, path=""):
    """It has to show equal answers, mark the drafts and leave nothing. Gives the summary."""
    # A drafter as large as its target never pays, so the mode is forced.
    options = ["--target", MODEL, "--drafter", MODEL, "--dtype", "float32", "--mode", "ordinary"]
    patience = Patience(tmp_path / "patience")
    env = patience.environment(os.environ) | {"PATH": path + os.environ["PATH"]}
    with patience.for_all(), Demo(tmp_path, *options, *more, env=env) as demo:
        assert demo.wait(500) == 0, demo.output
        assert not demo.descendants()

    plain, fast, marked, summary = re.fullmatch(
        r".*Without drafts:\n(.+)\n\nWith drafts:\n(.+)\n\n"
        r"The same again[^\n]*\n(.+?)\n\n((?:Without drafts  |Drafted  ).+)",
        demo.output,
        re.DOTALL,
    ).groups()
    assert plain == fast == marked.replace("[", "").replace("]", "")
    assert "The answers are equal, token for token." in summary
    drafted, tokens = map(int, re.search(r"Drafted +(\d+) of (\d+)", summary).groups())
    assert tokens / 3 < drafted < tokens
    share = sum(map(len, re.findall(r"\[([^]]*)\]", marked))) / len(plain)
    assert share == pytest.approx(drafted / tokens, abs=0.2)
    return summary


def test_the_demo_on_sglang_shows_the_speed_up(tmp_path):
    assert re.search(r"Speed-up +\d+\.\d\dx", run(tmp_path))


def test_the_demo_on_vllm_shows_no_time(tmp_path):
    engines = "--target-engine", "vllm", "--drafter-engine", "vllm"
    summary = run(tmp_path, *engines, path=f"{vllm_program().parent}{os.pathsep}")
    assert "Triton's interpreter" in summary
    assert "Speed-up" not in summary and "tokens/s" not in summary
