"""On top of vLLM's own speculation: a draft model, a tiny EAGLE3 head and a tiny MTP layer."""

import json
import random
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spectre.engine_patches.vllm_cpu import START_METHOD
from tests.engine.miniature import heads, sabotage
from tests.engine.miniature.checks import Ahead, Following, Saboteur
from tests.engine.miniature.heads import HOT_ONLY, STEPS
from tests.engine.miniature.models import SIZES
from tests.engine.miniature.traffic import prompt
from tests.engine.scripted import Scripted
from tests.engine.vllm_target.traffic import Known, request


def speculating(method, **more):
    config = {"method": method, "num_speculative_tokens": STEPS, **more}
    return "--speculative-config", json.dumps(config, default=str)


def with_mtp_layer(llama, folder):
    """The tiny Llama's weights as a MiMo, which is a Qwen2 with an MTP layer."""
    torch.manual_seed(1)
    weights, hidden = load_file(llama / "model.safetensors"), SIZES["hidden_size"]
    for name in [name for name in weights if re.search("[qkv]_proj", name)]:
        weights[name.replace("weight", "bias")] = torch.zeros(len(weights[name]))
    last, added = "model.layers.1.", "model.mtp_layers.0."
    for name in [name for name in weights if name.startswith(last)]:
        weights[name.replace(last, added)] = weights[name].clone()
    weights[f"{added}input_proj.weight"] = 0.25 * torch.randn(hidden, 2 * hidden)
    for name in ("token", "hidden", "final"):
        weights[f"{added}{name}_layernorm.weight"] = torch.ones(hidden)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    own = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    transformers.Qwen2Config(**SIZES, **own).save_pretrained(folder)
    return folder


def commits_of(drafter):
    return [commit for verdict in drafter.steps for commit in verdict.commits]


async def run(drafter, known):
    async with drafter:
        await known.replay(drafter)
    return commits_of(drafter)


class TestDraftModel:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start, llama, tmp_path_factory):
        heads.standalone(llama / "model", folder := tmp_path_factory.mktemp("drafter"))
        with start(*speculating("draft_model", model=folder)) as engine:
            yield engine.wait()

    @pytest.fixture(scope="class")
    @classmethod
    def long(cls, reference):
        return Known(reference, {"r": request(prompt(random.Random(5), 9), 80, ignore_eos=True)})

    async def test_without_drafts_every_step_is_the_engines_own(self, engine, long):
        commits = await run(silent := Scripted(engine.url, "silent"), long)
        assert (silent.hello.local_length, silent.hello.widths) == (STEPS, (STEPS + 1, 5, 8))
        assert {verdict.step.width for verdict in silent.steps} == {STEPS + 1}
        assert {(each.verified, each.local_verified) for each in commits} == {(0, STEPS)}
        assert all(each.local_right == len(each.tokens) - 1 for each in commits[:-1])
        assert 1.5 < 80 / len(commits) < STEPS

    async def test_a_draft_that_does_not_override_never_costs_a_token(self, engine, long):
        alone = await run(Scripted(engine.url, "silent"), long)
        misled = await run(Following(engine.url, long.script, 0, misled=True), long)
        assert [each.tokens for each in misled] == [each.tokens for each in alone]

    async def test_a_long_draft_goes_on_where_the_local_one_was_right(self, engine, long):
        commits = (await run(Following(engine.url, long.script, 16), long))[:-3]
        extended = [each for each in commits if each.local_right == STEPS]
        assert max(len(each.tokens) for each in extended) == 8
        assert all(len(each.tokens) == 1 + max(STEPS, each.verified) for each in extended)

    async def test_a_grammar_keeps_the_local_drafts_while_the_engine_waits(self, engine, reference):
        anything = {"structured_outputs": {"regex": "[ -~]{40}"}}
        known = Known(reference, {"r": request(prompt(random.Random(5), 9), 40, **anything)})
        await run(drafter := Following(engine.url, known.script, 0, misled=True), known)
        assert drafter.local_accepted["r"] > 0

    @pytest.mark.parametrize(("make", "kind"), [(Scripted, "erratic"), (Ahead, "right")])
    async def test_mixed_requests(self, engine, known, make, kind):
        await run(drafter := make(engine.url, kind, known.script), known)
        assert sum(drafter.accepted.values()) and sum(drafter.local_accepted.values())

    async def test_a_fault_in_a_worker_leaves_the_local_drafter(self, engine, known, long):
        """For good, so this is the last test."""
        await run(drafter := Saboteur(engine.url, known.script, "worker"), known)
        assert {error.code for error in drafter.refusals} == {"disabled"}
        before = engine.metric("vllm:spec_decode_num_accepted_tokens_total")
        answer = engine.post("/v1/completions", long.cases["r"].body)
        assert answer["choices"][0]["token_ids"] == long.ids("r")
        assert engine.metric("vllm:spec_decode_num_accepted_tokens_total") > before + 20


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
async def test_a_head(start, llama, reference, known, tmp_path, method):
    """EAGLE3 has no async scheduling or padding. MTP starts as on a GPU, and is taken for MLA."""
    if method == "eagle3":
        heads.eagle3(llama / "model", tmp_path)
        engine = start(*speculating(method, model=tmp_path), "--no-async-scheduling", padded=False)
    else:
        model = with_mtp_layer(llama / "model", tmp_path)
        env = {START_METHOD: "spawn", sabotage.WARM_UP: "1", sabotage.AS_MLA: "1"}
        engine = start(*speculating(method), "--tokenizer", llama / "model", model=model, env=env)
    hot = Known(reference, {"r": request([1, 2, 3], 40, **HOT_ONLY)})
    with engine:
        commits = await run(silent := Scripted(engine.wait().url, "silent"), hot)
        assert {each.local_verified for each in commits[:-1]} == {STEPS}
        assert silent.local_accepted["r"] or method == "mtp"  # whose drafts are of any token
        commits = await run(Scripted(engine.url, "right", known.script), known)
        assert max(len(each.tokens) for each in commits) == 8
        await run(ahead := Ahead(engine.url, "right", known.script), known)
        assert sum(ahead.accepted.values()) > 50
        assert set(engine.lags.read_text().split()) <= {"0", "1"}  # never behind drafts in flight
