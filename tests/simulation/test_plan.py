import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from spectre.gateway.tools import profiles
from spectre.gateway.tools.plan import command as plan

FORMAT_1 = Path(__file__).with_name("profile-1.json")
STATED = ["--step-ms", "1=100,8=800", "--call-ms", "3+8", "--acceptance", "75", "--streams", "16"]


def test_a_stored_profile_gives_a_table_and_a_plot(tmp_path, capsys):
    assert plan.main([str(FORMAT_1), "--streams", "4", "--plot", str(tmp_path / "p.svg")]) == 0
    out = capsys.readouterr().out
    assert out.startswith("Simulated: 1 x big, 1 x small")
    assert 1.2 < float(re.search(r"^ +4 +([0-9.]+)x .* ms$", out, re.M)[1]) < 2.5
    assert "Assumed: made up\\x1b[2J" in out
    assert "4 streams" in [node.text for node in ElementTree.parse(tmp_path / "p.svg").iter()]


def test_stated_times_do_too_and_a_guess_beyond_them_is_called_one(capsys):
    assert plan.main(STATED) == 0
    out = capsys.readouterr().out
    assert re.search(r"^ +16 +(0\.9[789]|1\.00)x .* - +-$", out, re.M)
    assert "Doubtful at 16 streams" in out


def test_format_1_is_read_and_written_whole(tmp_path):
    profiles.write(tmp_path / "again.json", profiles.parse(profiles.read(FORMAT_1)))
    again = json.loads((tmp_path / "again.json").read_text())
    assert again.items() >= json.loads(FORMAT_1.read_text()).items() and not again["local_length"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 2}, "format 2: upgrade"),
        ({"format": None}, 'needs "format": 1'),
        ({"sides": []}, "comes from --profile"),
        ({"acceptance": 75}, "$.acceptance"),
        ({"step_ms": {}}, "$.step_ms"),
        ({"step_ms": {"1": 0}}, "$.step_ms"),
        ({"step_ms": {"one": 5}}, "$.step_ms"),
        ({"widths": [2, 4]}, "must hold 1"),
    ],
)
def test_a_bad_profile_is_refused_by_name(change, said, tmp_path, capsys):
    (path := tmp_path / "p.json").write_text(json.dumps(json.loads(FORMAT_1.read_text()) | change))
    assert plan.main([str(path)]) == 1
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["--step-ms", "20"], "or --call-ms, --acceptance"),
        (["missing.json"], "cannot read missing.json"),
        ([*STATED, "--plot", "p.txt"], "--plot needs"),
        ([*STATED, "--targets", "100000"], "scale targets and tails down"),
    ],
)
def test_bad_arguments_are_refused_before_any_simulation(argv, said, capsys):
    assert plan.main(argv) == 1
    assert said in capsys.readouterr().err


def test_a_share_is_not_taken_for_a_percentage(capsys):
    with pytest.raises(SystemExit):
        plan.main([*STATED, "--acceptance", "0.75"])
    assert "expected a percentage" in capsys.readouterr().err


def test_the_baseline_is_the_targets_own_drafter(capsys):
    def run(*flags):
        times = "--step-ms", "1=100,64=110", "--call-ms", "3+8", "--acceptance", "75"
        assert plan.main([*times, "--streams", "1", *flags]) == 0
        out = capsys.readouterr().out
        return float(re.search(r"^ +1 +([0-9.]+)x", out, re.M)[1]), out

    gain, out = run()
    assert gain > 1.8 and "over plain decoding" in out
    gain, out = run("--local-length", "3", "--local-acceptance", "90")
    assert 0.95 < gain < 1.4
    assert re.search(r"own drafter, which drafts 3 tokens and gives 3\.[345]\d a step", out)
    assert plan.main([*STATED, "--local-length", "3"]) == 1
    assert "go together" in capsys.readouterr().err
