"""`spectre demo` from start to end, on real engines."""

import os
import re

import pytest

from tests.engine.patience import Patience
from tests.tools.demo_process import Demo

pytestmark = pytest.mark.engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_demo_shows_equal_answers_marks_the_drafts_and_leaves_nothing(tmp_path):
    # A drafter as large as its target never pays, so the mode is forced.
    options = ["--target", MODEL, "--drafter", MODEL, "--dtype", "float32", "--mode", "ordinary"]
    patience = Patience(tmp_path / "patience")
    env = patience.environment(os.environ)
    with patience.for_all(), Demo(tmp_path, *options, env=env) as demo:
        assert demo.wait(500) == 0, demo.output
        assert not demo.descendants()

    plain, fast, marked, summary = re.fullmatch(
        r".*Without drafts:\n(.+)\n\nWith drafts:\n(.+)\n\n"
        r"The same again[^\n]*\n(.+)\n\n(Without .+)",
        demo.output,
        re.DOTALL,
    ).groups()
    assert plain == fast == marked.replace("[", "").replace("]", "")
    assert "The answers are equal, token for token." in summary
    assert re.search(r"Speed-up +\d+\.\d\dx", summary)
    drafted, tokens = map(int, re.search(r"Drafted +(\d+) of (\d+)", summary).groups())
    assert tokens / 3 < drafted < tokens
    share = sum(map(len, re.findall(r"\[([^]]*)\]", marked))) / len(plain)
    assert share == pytest.approx(drafted / tokens, abs=0.2)
