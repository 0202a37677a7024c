"""What a server with the plugin comes up with on a faked GPU, beside a stock one."""

import pytest

from tests.engine.gpu.shapes import RECURRENT, SHAPES
from tests.engine.gpu.starting import EAGLE3, NEXTN, faked_gpu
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
    with faked_gpu(new_log("faked")) as start:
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


def test_under_dp_attention_each_group_keeps_to_deepeps_rows(start):
    flags = "--attn-dp-size", 8, "--moe-a2a-backend", "deepep", "--cuda-graph-max-bs-decode", 128
    stock, ours = (
        start("B200", "deepseek-v3", *flags),
        start("B200", "deepseek-v3", *flags, *PLUGIN),
    )
    rows = [step["width"] * step["sizes"][-1] for step in ours["steps"]]
    assert rows == [128, 126, 125, 128]
    assert 0.9 * stock["kv_tokens"] < ours["kv_tokens"] < stock["kv_tokens"]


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
    assert "has not run on a GPU yet" in start("H100", LLAMA, *PLUGIN)["log"]


HEADS = [
    ("A100", LLAMA, (*EAGLE3, "--max-running-requests", 256)),
    ("H100", LLAMA, EAGLE3),
    ("B200", LLAMA, EAGLE3),
    ("H100", LLAMA, (*EAGLE3, "--speculative-draft-attention-backend", "triton")),
    ("B200", "deepseek-v3", NEXTN),
    ("H100", "deepseek-v3", (*NEXTN, "--attention-backend", "triton")),
    ("H100", "deepseek-v3.2", NEXTN),
]


@pytest.mark.parametrize(
    "case", HEADS, ids=lambda case: "-".join(map(str, [*case[:2], *case[2][len(NEXTN) :]]))
)
class TestOnTopOfAHead:
    @pytest.fixture
    def servers(self, start, case):
        gpu, name, flags = case
        return start(gpu, name, *flags), start(gpu, name, *flags, variable="1")

    def test_the_heads_own_steps_and_limits_are_stocks(self, servers):
        stock, ours = servers
        assert stock["steps"] == ours["steps"][:1]
        assert stock["steps"][0]["verify"]["width"] == 4
        for name in ("requests", "reserved_tokens"):
            assert ours[name] == stock[name]
        for name in ("attention_backend", "page_size", "cuda_graph_config", "mem_fraction_static"):
            assert ours["settings"][name] == stock["settings"][name]

    def test_each_wider_step_has_graphs_to_verify_and_to_extend(self, servers):
        own, *wider = servers[1]["steps"]
        for width, step in zip((8, 16), wider, strict=True):
            allowed = sum(limit >= width for limit in servers[1]["width_limits"])
            for phase in ("verify", "extend"):
                ours, stock = step[phase], own[phase]
                assert (ours["backend"], ours["mode"]) == (stock["backend"], stock["mode"])
                assert ours["width"] == width and ours["workspace_share"] <= 1
                assert ours["sizes"][-1] == min(allowed, stock["sizes"][-1])
            assert (step["draft"], step["host_lengths"]) == (own["draft"], own["host_lengths"])
            if own["mask"]:
                layout, requests, cells = step["mask"]
                assert (layout, requests) == (own["mask"][0], step["verify"]["sizes"][-1])
                assert cells >= requests * width * width

    def test_the_kv_pool_pays_for_the_wider_steps_and_for_little_more(self, servers):
        stock, ours = servers
        own, *wider = ours["steps"]
        rows = [step["verify"]["width"] * step["verify"]["sizes"][-1] for step in (own, *wider)]
        graphs = sum(len(step[phase]["sizes"]) for step in wider for phase in ("verify", "extend"))
        uncounted = (max(rows) - rows[0]) * ROW_BYTES + graphs * GRAPH_BYTES
        spare = ours["free"] - uncounted - stock["free"]
        print(
            f"KV tokens: {stock['kv_tokens']} and {ours['kv_tokens']}; {spare / MIB:.0f} MiB spare"
        )
        assert 0 <= spare < 1.5 * GIB
        assert ours["reported_gb"]["wide_verify"] > 0


def test_an_index_of_pooled_keys_keeps_the_heads_width(start):
    """SGLang asserts at each step that the index's tail was made for that step's width."""
    ours = start("H100", "deepseek-v3.2", *NEXTN, variable="1", index_kpool=4)
    assert [step["verify"]["width"] for step in ours["steps"]] == [ours["index_tail"]] == [4]
