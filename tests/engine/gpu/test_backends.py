"""SGLang's GPU attention back ends and graph runner, on a CPU, against a stock engine."""

import asyncio
import contextlib
import random
import re

import aiohttp
import pytest

from spectre.engine_patches.protocol import Draft
from tests.engine.cases import ask, roughly
from tests.engine.gpu import emulation
from tests.engine.miniature import families, models
from tests.engine.miniature.test_images import CASES as IMAGES
from tests.engine.miniature.traffic import Known, prompt, request
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN, Engine, gpus

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(gpus() > 0, reason="the other tests run the real thing"),
]

LIMITS = ("--context-length", 128, "--max-running-requests", 4, "--mamba-track-interval", 64)
TRITON = ("--attention-backend", "triton", "--triton-attention-num-kv-splits", 2)
GRAPHS = ("--cuda-graph-bs-decode", 1, 4, "--cuda-graph-backend-prefill", "disabled")
WITH_GRAPHS = {emulation.GRAPHS: "1", "SGLANG_LOG_DECODE_GRAPH_KEY": "1"}


class Cycling(Scripted):
    """Drafts of one length for all, which changes at each step. Their last token is wrong."""

    LENGTHS = (0, 7, 0, 2, 4)

    def _drafts(self, sequence):
        followed = self.open[sequence]
        (answer,) = self.answers[followed.name, followed.prompt]
        at = len(followed.output)
        length = self.LENGTHS[len(self.steps) % len(self.LENGTHS)]
        right = answer[at : at + max(length, 1)] or [0]
        return [Draft(sequence, at, (*right[:-1], right[-1] ^ 1), length, 1.0)]


@pytest.fixture
def compare(new_log, tmp_path):
    """Runs three requests at once with drafts, and checks them. Gives the engine and the widths."""

    @contextlib.asynccontextmanager
    async def compare(model, *flags, env=None, common=(), each=({}, {}, {}), stock_flags=()):
        emulated = emulation.environment(tmp_path)
        stock_env = emulated if stock_flags else None
        env = emulated | {"SPECTRE_CPU_OVERLAP": "1"} | (env or {})
        common = *LIMITS, "--skip-server-warmup", *common
        rand = random.Random(0)
        lengths = 3, families.WINDOW - 6, 56
        bodies = {
            f"r{length}": request(prompt(rand, length), 16, logprobs=True, ignore_eos=True) | more
            for length, more in zip(lengths, each, strict=True)
        }
        with (
            Engine(model, *common, *stock_flags, log=new_log("stock"), env=stock_env) as stock,
            Engine(model, *PLUGIN, *common, *flags, log=new_log("emulated"), env=env) as engine,
        ):
            known = Known(stock, bodies)
            async with Cycling(engine.wait().url, "right", known.script) as drafter:
                await known.replay(drafter)
            assert 0 < sum(drafter.accepted.values()) < sum(drafter.verified.values())
            assert {verdict.step.width for verdict in drafter.steps} == set(drafter.hello.widths)
            yield engine, known

    return compare


def assert_padded_graphs_ran(engine):
    assert engine.settings()["attention_backend"] == "triton"
    replays = re.findall(r"key_size=(\d+) \(bs\) mode=(\w+) raw_bs=(\d+)", engine.output())
    assert {mode for size, mode, batch in replays if size != batch} == {"DECODE", "TARGET_VERIFY"}


async def test_triton_with_graphs_and_a_sliding_window_pool(compare, tmp_path):
    """Against stock on Triton, whose window in a decode step is a token short of the model's."""
    model = families.save("gpt-oss", tmp_path / "model")
    async with compare(model, *TRITON, *GRAPHS, env=WITH_GRAPHS, stock_flags=TRITON) as (engine, _):
        assert_padded_graphs_ran(engine)


async def test_triton_with_recurrent_state_and_graphs_that_are_renewed(compare, tmp_path):
    model = families.save("qwen3.5", tmp_path / "model")
    async with compare(model, *TRITON, *GRAPHS, env=WITH_GRAPHS) as (engine, known):
        assert_padded_graphs_ran(engine)
        update = {"model_path": str(model), "recapture_cuda_graph": True}
        assert engine.post("/update_weights_from_disk", update)["success"]
        assert engine.output().count("SPECTRE's graphs and attention buffers take") == 2
        async with Cycling(engine.url, "right", known.script) as drafter:
            await known.replay(drafter, list(known.bodies)[-1:])
        assert {verdict.step.width for verdict in drafter.steps} == {1, 4}


async def test_triton_with_graphs_and_lora(compare, tmp_path):
    folder = models.save_llama(tmp_path)
    lora = "--enable-lora", "--lora-paths", f"adapter={folder / 'adapter'}"
    each = {"lora_path": "adapter"}, {}, {"lora_path": "adapter"}
    options = {"env": WITH_GRAPHS, "common": lora, "each": each}
    async with compare(folder / "model", *TRITON, *GRAPHS, **options) as (engine, _):
        assert_padded_graphs_ran(engine)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-moe"], ids=["window", "no-window"])
async def test_flashinfers_plans_and_hidden_states(compare, tmp_path, family):
    model = families.save(family, tmp_path / "model")
    options = {
        "common": ["--enable-return-hidden-states"],
        "each": [{"return_hidden_states": True}] * 3,
    }
    async with compare(model, "--attention-backend", "flashinfer", **options) as (engine, known):
        assert engine.settings()["attention_backend"] == "flashinfer"
        assert all(answer["meta_info"]["hidden_states"] for answer in known.answers.values())


async def test_positions_after_an_image_need_no_lengths_on_the_host(new_log, tmp_path):
    model, env = models.save_qwen_vl(tmp_path / "model"), emulation.environment(tmp_path)
    with (
        Engine(model, "--skip-server-warmup", log=new_log("stock")) as stock,
        Engine(model, *PLUGIN, "--skip-server-warmup", log=new_log("emulated"), env=env) as engine,
    ):
        answers = []
        for server in (stock, engine):
            async with aiohttp.ClientSession(server.wait().url) as http:
                answers.append(await asyncio.gather(*(ask(http, case) for case in IMAGES.values())))
    assert answers[1] == roughly(answers[0])
