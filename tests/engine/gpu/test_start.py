"""What a server with the plugin comes up with on a faked GPU, beside a stock one."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.gpu.shapes import RECURRENT, SHAPES
from tests.engine.servers import PLUGIN

pytestmark = pytest.mark.engine

MIB, GIB = 1 << 20, 1 << 30
# SGLang's allowances for what a fake cannot count: a graph's activations, and the driver's memory.
ROW_BYTES, GRAPH_BYTES = 2 * MIB, 8 * MIB
LLAMA, HYBRID = "llama-3.1-8b", "qwen3.5-9b"
CASES = [(gpu, name, ()) for gpu in ("A100", "H100", "B200") for name in SHAPES]
CASES.remove(("A100", "deepseek-v3.2", ()))  # its kernels need Hopper
CASES += [
    ("H100", LLAMA, ("--page-size", 64)),
    ("H100", LLAMA, ("--decode-attention-backend", "flashinfer")),
    ("H100", LLAMA, ("--max-running-requests", 6)),
    ("H100", "gemma-3-12b", ("--attention-backend", "triton", "--tp-size", 4)),
    ("H100", HYBRID, ("--disable-radix-cache",)),
    ("B200", HYBRID, ("--mamba-radix-cache-strategy", "extra_buffer")),
]


@pytest.fixture(scope="module")
def start(new_log):
    env = {name: value for name, value in os.environ.items() if name != "SPECTRE_CPU"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    log = new_log("faked")
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-m", "tests.engine.gpu.faked"],
            cwd=Path(__file__).parents[3],
            env=env | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):

        @functools.cache
        def start(gpu, name, *flags, fails=False, architecture=None):
            config, weights_gb, ranks = SHAPES[name]
            config = config | ({"architectures": [architecture]} if architecture else {})
            flags = "--tp-size", ranks, *flags
            case = {"gpu": gpu, "config": config, "weights_gb": weights_gb, "flags": flags}
            print(json.dumps(case), file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, log.read_text()
            found = json.loads(line)
            assert ("error" in found) == fails, found.get("error")
            return found

        start.log = log
        yield start


@pytest.fixture(params=CASES, ids=lambda case: "-".join(map(str, [*case[:2], *case[2]])))
def servers(request, start):
    gpu, name, flags = request.param
    return start(gpu, name, *flags), start(gpu, name, *flags, *PLUGIN)


def test_steps_without_drafts_get_stocks_backend_pages_and_graphs(servers):
    stock, ours = servers
    for name in ("attention_backend", "decode_attention_backend", "page_size", "cuda_graph_config"):
        assert ours["settings"][name] == stock["settings"][name]
    assert stock["steps"][0]["mode"] == "DECODE"
    assert stock["steps"][0].items() <= ours["steps"][0].items()


def test_the_kv_pool_pays_for_the_graphs_and_for_little_more(servers):
    stock, ours = servers
    print(f"KV tokens: stock {stock['kv_tokens']}, with the plugin {ours['kv_tokens']}")
    plain, *drafted = ours["steps"]
    rows = max(step["width"] * step["sizes"][-1] for step in drafted)
    graphs = sum(len(step["sizes"]) for step in drafted)
    uncounted = max(0, rows - plain["sizes"][-1]) * ROW_BYTES + graphs * GRAPH_BYTES
    assert 0 <= ours["free"] - uncounted - stock["free"] < 1.5 * GIB
    assert ours["reported_gb"]["target_verify"] > 0
    assert graphs <= 40


def test_a_batch_that_has_a_stock_graph_has_one_at_each_width_that_it_may_take(servers):
    _, ours = servers
    plain, *drafted = ours["steps"]
    assert ours["width_limits"][0] == drafted[-1]["width"]
    for step in drafted:
        assert step["mode"] == "TARGET_VERIFY" and step["workspace_share"] <= 1
        allowed = sum(limit >= step["width"] for limit in ours["width_limits"])
        assert step["sizes"][-1] == min(allowed, plain["sizes"][-1])


@pytest.mark.parametrize("gpu", ["A100", "H100", "B200"])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_models_run_as_many_requests_as_stock(start, gpu, name):
    stock, ours = start(gpu, name), start(gpu, name, *PLUGIN)
    assert ours["requests"] == stock["requests"]
    assert ours["width_limits"].count(4) == ours["state_slots"] >= 32
    assert set(ours["width_limits"]) == {1, 4}


def test_the_batches_of_the_paper_get_four_draft_tokens(start):
    limits = start("H100", LLAMA, *PLUGIN)["width_limits"]
    assert [limits[size - 1] for size in (32, 64, 128, 200, 256)] == [8, 8, 5, 3, 1]


@pytest.mark.parametrize(
    ("gpu", "name", "expected"),
    [
        ("A100", LLAMA, [True] * 4),  # FlashInfer
        ("H100", LLAMA, [False] * 4),
        ("B200", LLAMA, [False] * 4),
        ("A100", "gpt-oss-20b", [False] * 4),  # Triton
        ("H100", HYBRID, [False] * 2),
    ],
)
def test_few_steps_need_lengths_on_the_host(start, gpu, name, expected):
    assert [step["host_lengths"] for step in start(gpu, name, *PLUGIN)["steps"]] == expected


def test_replayssm_keeps_its_one_width_and_needs_no_other_flag(start):
    ours = start("H100", HYBRID, *PLUGIN, "--enable-linear-replayssm-spec")
    assert [(step["mode"], step["width"]) for step in ours["steps"]] == [("TARGET_VERIFY", 4)]
    assert set(ours["width_limits"]) == {4}


def test_deepep_gets_no_more_rows_than_it_can_dispatch(start):
    ours = start("H100", "qwen3-30b-a3b", *PLUGIN, "--tp-size", 2, "--moe-a2a-backend", "deepep")
    rows = [step["width"] * step["sizes"][-1] for step in ours["steps"][1:]]
    assert max(rows) == 2 * 128
    assert ours["width_limits"].count(8) == 32


def test_a_pool_too_small_for_the_graphs_is_explained(start):
    flags = *PLUGIN, "--mem-fraction-static", 0.2
    assert "SPECTRE needs" in start("A100", LLAMA, *flags, fails=True)["error"]


@pytest.mark.parametrize(
    ("flags", "architecture", "expected"),
    [
        ((), "Llama4ForConditionalGeneration", "Llama 4 on FlashAttention"),
        ((), "IQuestQ1ForCausalLM", "IQuest Q1"),
        (("--attention-backend", "flex_attention"), None, "--attention-backend flex_attention"),
        (("--tp-size", 2, "--dcp-size", 2), None, "--dcp-size above 1"),
    ],
)
def test_refusals_are_by_name(start, flags, architecture, expected):
    found = start("H100", LLAMA, *PLUGIN, *flags, fails=True, architecture=architecture)
    assert f"SPECTRE does not work with {expected}" in found["error"]


def test_the_log_says_that_this_path_has_not_run_on_a_gpu(start):
    start("H100", LLAMA, *PLUGIN)
    assert "has not run on a GPU yet" in start.log.read_text()
