"""From two engines to a drafter: the path that a pair takes, and faults on the way."""

import asyncio
from types import SimpleNamespace

import pytest

from spectre.gateway.config import schema
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.compressor import Compressor
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.engines.base import Completion, DrafterError
from spectre.gateway.engines.http import ServerFault
from spectre.gateway.runtime.pair import DrafterPair, pair_spec, path_reason
from spectre.gateway.runtime.tail_replica import Tail
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.vocabulary import loader
from spectre.gateway.vocabulary.id_map import difference
from spectre.gateway.vocabulary.load import load_files, load_vocabulary
from spectre.gateway.vocabulary.loader import VocabularyLoader
from tests.vocabulary.doubles import Completions, Recorder, Routes, encode
from tests.vocabulary.families import FAMILIES, write_family
from tests.vocabulary.test_conversations import MESSAGES
from tests.vocabulary.test_translation import guess


async def loaded(loading):
    await asyncio.wait_for(loading.task, 60)
    return loading.vocabulary


@pytest.mark.parametrize(("ours", "path"), [("qwen3", "ids"), ("r1-distill", "mapped")])
async def test_ids_pass_until_the_vocabularies_show_a_difference(
    ours, path, families, family_files
):
    target, recorder, (folder, tokenizer) = families[ours], Recorder(), family_files["qwen3"]
    engine = Routes(tokenizer, prefix_cache=False)
    engine.drafter = lambda draft_steps: recorder
    theirs = VocabularyLoader(lambda: load_vocabulary(str(folder), engine), lambda: None)
    replica = SimpleNamespace(
        engine=engine,
        vocabulary=lambda _: theirs,
        config=Tail("tail", Endpoint("http://tail")),
        url="http://tail",
        prefill=SimpleNamespace(rate=None),
        queue=SimpleNamespace(scheduler=SimpleNamespace(room=lambda _: (1, 4096))),
    )
    compressor = Compressor(schema.Compression())
    early = pair_spec(
        replica, compressor, engine.facts.fingerprint, SimpleNamespace(vocabulary=target)
    )
    assert early.path == "ids" and "not compared" in path_reason(early)
    await loaded(theirs)
    spec = pair_spec(
        replica, compressor, engine.facts.fingerprint, SimpleNamespace(vocabulary=target)
    )
    assert spec.path == path
    assert (spec == early) == (path_reason(spec) is None) == (path == "ids")
    pair = DrafterPair(spec, Planner(Settings()), "target", lambda: None)
    pair.open(0, await target.tokenize(await target.render(MESSAGES)), None)
    await guess(pair, ())
    assert tokenizer.decode(recorder.shown[-1], False).startswith("<|im_start|>system\nBe brief.")


@pytest.mark.parametrize("failing", range(5))
@pytest.mark.parametrize("source", ["files", "routes"])
async def test_a_passing_fault_does_not_pass_for_the_lack_of_a_template(
    source, failing, families, family_files, monkeypatch
):
    """The engine was started with another template than its files have."""
    monkeypatch.setattr(loader, "FIRST_RETRY", 0)
    (folder, tokenizer), calls, problems = family_files["qwen3-instruct"], [], []

    async def render(messages, thinking):
        calls.append(messages)
        if len(calls) == failing + 1:
            raise DrafterError("/tokenize answered 503")
        return await families["qwen3"].render(messages, thinking)

    engine, name = Routes(tokenizer, render), str(folder) if source == "files" else None
    loading = VocabularyLoader(
        lambda: load_vocabulary(name, engine), lambda: problems.append(loading.problem)
    )
    assert (await loaded(loading)).template == families["qwen3"].template
    assert "503" in problems[0] and problems[1:] == [None]


@pytest.mark.parametrize("failing", range(5))
async def test_nor_does_one_refusal(failing, families, family_files):
    calls = []

    async def render(messages, thinking):
        calls.append(messages)
        return (
            None
            if len(calls) == failing + 1
            else await families["qwen3"].render(messages, thinking)
        )

    vocabulary = await load_vocabulary(None, Routes(family_files["qwen3"][1], render))
    assert vocabulary.template == families["qwen3"].template


async def test_a_template_that_raises_at_a_probe_is_still_learnt(families, family_files):
    async def render(messages, thinking):
        if {"system", "tool"} & {message["role"] for message in messages}:
            raise ServerFault("/apply-template answered 500", b"")
        return await families["llama3"].render(messages, thinking)

    vocabulary = await load_vocabulary(None, Routes(family_files["llama3"][1], render))
    assert vocabulary.template.is_like(families["llama3"].template)


async def test_probes_that_a_full_text_tail_did_not_run_are_made_again(families, family_files):
    target, tokenizer = families["qwen2"], family_files["qwen2"][1]
    prompt = await target.render(MESSAGES) + "So"
    for skipped in ([0], [2], range(6)):
        engine, calls = Completions(tokenizer), iter(range(100))

        async def complete(*args, run=engine.complete, calls=calls, skipped=skipped):
            return Completion("") if next(calls) in skipped else await run(*args)

        engine.complete = complete
        drafter = ByText(engine, target)
        drafter.open(0, await target.tokenize(prompt), None)
        for _ in range(2):
            await guess(drafter, ())
        assert engine.shown.count(prompt) == 1


async def test_llama_cpp_gets_the_bos_that_it_leaves_out_of_its_template(families, family_files):
    local, tokenizer, recorder = families["llama3"], family_files["llama3"][1], Recorder()

    async def render(messages, thinking):
        return (await local.render(messages, thinking)).removeprefix("<|begin_of_text|>")

    tail = await load_vocabulary(None, Routes(tokenizer, render, kind="llama.cpp"))
    assert difference(local, tail) is None
    target = families["qwen2"]
    drafter = Translated(recorder, target, tail)
    drafter.open(0, await target.tokenize(await target.render(MESSAGES)), None)
    await guess(drafter, await target.encode("So"))
    assert recorder.shown[-1] == encode(tokenizer, await local.render(MESSAGES) + "So")


async def test_spaces_that_an_engine_decodes_into_its_template_are_not_doubled(
    vocabularies, tokenizers
):
    local, tokenizer = vocabularies["spm"], tokenizers["spm"]

    async def render(messages, thinking):
        text = await local.render(messages, thinking)
        return text and tokenizer.decode(encode(tokenizer, text), skip_special_tokens=False)

    assert await render(MESSAGES[1:], None) != await local.render(MESSAGES[1:])
    routed = await load_vocabulary(None, Routes(tokenizer, render))
    assert routed.template == local.template


async def test_a_template_may_mark_the_assistants_text_for_training(families, tmp_path):
    family = FAMILIES["qwen2"]
    marked = "{%- generation -%}{{ m.content }}{% endgeneration %}"
    write_family(
        family._replace(template=family.template.replace("{{ m.content }}", marked)), tmp_path
    )
    assert (await load_files(str(tmp_path))).template == families["qwen2"].template
