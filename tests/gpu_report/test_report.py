from dataclasses import replace

import pytest

from benchmarks.gpu import __main__ as runner
from benchmarks.gpu import host, model, speed

BREAKS = "import sys; open(sys.argv[1] + '/plugin.log', 'w').write('out of memory'); sys.exit(3)"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs some of three scripted parts. Gives the exit status and the report."""
    parts = {
        "good": runner.Part(("-c", "print('| a table |')")),
        "bad": runner.Part(("-c", BREAKS, "LOGS")),
        "endless": runner.Part(("-c", "import signal; signal.pause()")),
    }
    monkeypatch.setattr(runner, "PARTS", parts)
    monkeypatch.setattr(host, "gpu_memory", lambda: None)
    return lambda *names: (
        runner.main([*names, "--out", str(tmp_path)]),
        (tmp_path / "report.md").read_text(),
    )


def test_results_accumulate_and_a_failure_shows_with_the_end_of_its_log(report):
    status, text = report("bad")
    assert status == 1
    assert "| bad | **failed**: exit status 3" in text and "| good | not run" in text
    assert "The end of plugin.log:\n\n````text\nout of memory" in text

    status, text = report("good")
    assert status == 0
    assert "| bad | **failed**" in text and "| good | passed" in text and "| a table |" in text
    assert "A rehearsal on a CPU" in text and "Hardware: no GPU" in text


def test_a_failure_does_not_stop_the_later_parts(report):
    status, text = report("bad", "good")
    assert status == 1 and "| good | passed" in text


def test_a_part_is_stopped_at_its_limit(report, monkeypatch):
    monkeypatch.setattr(runner, "PART_SECONDS", 0.1)
    status, text = report("endless")
    assert status == 1 and "stopped at the limit" in text


def test_an_80_gb_card_takes_the_whole_model_twice_and_a_smaller_one_fewer_layers():
    tokens = max(map(speed.kv_tokens, speed.LENGTHS, speed.LENGTHS.values()))
    assert round(model.LLAMA_8B.parameters / 1e7) == 803
    assert model.LLAMA_8B.fitted(78 * model.GIB, 2, tokens) == model.LLAMA_8B
    assert 1 < model.LLAMA_8B.fitted(44 * model.GIB, 2, tokens).num_hidden_layers < 32
    with pytest.raises(SystemExit, match="do not fit"):
        model.LLAMA_8B.fitted(16 * model.GIB, 2, tokens)


def test_a_part_for_vllm_is_skipped_with_the_reason_where_there_is_none(report, monkeypatch):
    runner.PARTS["bad"] = replace(runner.PARTS["bad"], needs_vllm=True)
    monkeypatch.setattr(host, "why_no_vllm", lambda: "there is no vllm on PATH")
    status, text = report("bad")
    assert status == 0 and "| bad | skipped: there is no vllm on PATH |" in text
