"""What the plugin makes of vLLM's arguments, the graphs that it has captured, and its check."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from spectre.engine_patches.protocol import TARGET_VARIABLE
from tests.engine.forked import CPU_ENVIRONMENT
from tests.engine.servers import vllm_program


def ngram(length=3, **more):
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": length, **more}}


WIDTHS = {
    "plain": ({}, range(1, 9)),
    "only a length": ({"spec_tokens": 3}, range(1, 5)),
    "a length in the config": ({"speculative_config": {"num_speculative_tokens": 2}}, range(1, 4)),
    "a local drafter": (ngram(), range(4, 9)),
    "a long local drafter": (ngram(9), [10]),
    "a local drafter and LoRA": (ngram() | {"enable_lora": True}, [4]),
}
REFUSED = {
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "dual batch overlap": {"enable_dbo": True},
    "--skip-tokenizer-init": {"skip_tokenizer_init": True},
    "a model that generates no text": {"runner": "pooling"},
    "the lm-format-enforcer back end": {
        "structured_outputs_config": {"backend": "lm-format-enforcer"}
    },
    "rejection_sample_method block": ngram(rejection_sample_method="block"),
    "num_speculative_tokens_per_batch_size": ngram(
        num_speculative_tokens_per_batch_size=[[1, 8, 2]]
    ),
    "num_speculative_tokens above 63": {"spec_tokens": 64},
}
# The options, the attention back end's support, and the largest batch with a graph for each width.
GRAPHS = {
    "graphs": ({}, "UNIFORM_BATCH", {"1": 100, "3": 96, "5": 100, "8": 64}),
    "graphs beside a local drafter": (ngram(), "UNIFORM_BATCH", {"4": 100, "5": 100, "8": 64}),
    "graphs for plain decoding alone": (
        {},
        "UNIFORM_SINGLE_TOKEN_DECODE",
        {"1": 100, "3": 0, "5": 0, "8": 0},
    ),
}


@pytest.fixture(scope="module")
def found(llama):
    configs = {name: options for name, (options, _) in WIDTHS.items()} | REFUSED
    devices = {name: case[:2] for name, case in GRAPHS.items()}
    asked = json.dumps([str(llama / "model"), configs, devices])
    script = Path(__file__).with_name("in_its_python.py")
    env = os.environ | CPU_ENVIRONMENT | {TARGET_VARIABLE: "1", "HF_HUB_OFFLINE": "1"}
    command = [vllm_program().with_name("python"), "-P", script, asked]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", WIDTHS)
def test_widths(found, name):
    assert found[name] == list(WIDTHS[name][1])


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(found, name):
    assert f"SPECTRE does not work with {name}" in found[name]


@pytest.mark.parametrize("name", GRAPHS)
def test_steps_without_drafts_keep_their_full_graphs(found, name):
    assert found[name] == GRAPHS[name][2]


def test_steps_with_drafts_keep_to_the_captured_sizes(found):
    """At vLLM's usual 512 rows: the last batch of each width, and the first without drafts."""
    assert found["limits"] == {"64": 8, "65": 5, "100": 5, "101": 3, "166": 3, "167": 1}


def test_a_missing_hook_stops_the_start(found):
    assert "EngineCoreProc._process_input_queue" in found["missing"]
    assert "EngineCoreProc.has_work" in found["missing"]
