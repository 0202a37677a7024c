"""`spectre check` with the flags of `serve`, and on pairs that are the wrong way round."""

import asyncio

import pytest
from tokenizers import Tokenizer, models

from spectre.gateway.cli import main
from spectre.gateway.tools.check.model_size import size_of

SNAPSHOT = "/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/12fd25f77366fa6b3b4b7"


@pytest.fixture
def check(full_check, unread_vocabularies):
    return full_check


@pytest.fixture
def full_check(capsys):
    async def check(target, *tails, flags=()):
        drafters = [word for tail in tails for word in ("--drafter", tail.url)]
        status = await asyncio.to_thread(main, ["check", "--target", target.url, *drafters, *flags])
        return status, capsys.readouterr().out

    return check


def on_gpus(gib, **settings):
    return {"device": "cuda", "internal_states": [{"memory_usage": {"weight": gib}}], **settings}


async def test_the_quick_start_needs_no_config_file(check, lookalikes):
    target, tail = await lookalikes(plugin=True), await lookalikes()
    status, text = await check(target, tail, flags=["--port", "8123"])
    assert status == 0 and "would listen on 127.0.0.1:8123" in text
    assert f"ok    target at {target.url}" in text and f"ok    drafter at {tail.url}" in text
    assert "may refuse the name" not in text  # no client knows those two names
    status, text = await check(await lookalikes(), tail)
    assert status == 1 and "missing: SPECTRE_TARGET=1" in text


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ([], "--config --target is required"),
        (["--config", "c.yaml", "--drafter", "1"], "go with --target"),
        (["--target", "ftp://host"], "not an http or https URL"),
    ],
)
def test_wrong_flags_are_refused_as_by_serve(argv, said, capsys):
    for command in ("serve", "check"):
        with pytest.raises(SystemExit, match="2"):
            main([command, *argv])
        assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"model_path": SNAPSHOT}, {"model_path": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}),
        ({"model_path": "Qwen/Qwen3-4B"}, {"model_path": "Qwen/Qwen3-30B-A3B"}),
        ({"model_path": "Qwen2.5-7B-Instruct-1M"}, {"model_path": "/m/mixtral-8x7b/"}),
        (on_gpus(15.0), on_gpus(16.5, tp_size=8)),
    ],
)
async def test_a_swapped_pair_is_named_and_no_restart_is_advised(check, lookalikes, small, large):
    small = await lookalikes(**small)
    large = await lookalikes(plugin=True, speculative_algorithm="SPECTRE", **large)
    status, text = await check(small, large)
    findings = [line for line in text.splitlines() if line.startswith("      - ")]
    assert status == 1 and len(findings) == 1
    assert "the drafter is larger than its target" in findings[0] and large.url in findings[0]
    status, text = await check(large, small)
    assert status == 0 and "larger" not in text


async def test_folders_with_no_size_in_their_names_are_measured(check, lookalikes, tmp_path):
    servers = []
    for name, size in (("one", 1000), ("two", 3000)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(bytes(size))
        servers.append(await lookalikes(model_path=str(tmp_path / name)))
    assert "the drafter is larger than its target" in (await check(*servers))[1]
    assert "larger" not in (await check(*servers[::-1]))[1]


async def test_a_small_llama_cpp_in_the_targets_place_is_a_swap_too(check, lookalikes):
    small = await lookalikes()
    small.routes["/server_info"] = dict
    small.routes["/v1/models"] = lambda: {"data": [{"id": "m", "meta": {"n_params": 135_000_000}}]}
    _, text = await check(small, await lookalikes(model_path="org/model-8B"))
    assert "larger than its target (8B parameters against 0.135B" in text
    assert "only SGLang" not in text


async def test_one_drafter_that_is_too_large_hides_no_other_fault(check, lookalikes):
    servers = [await lookalikes(model_path=f"m-{size}B") for size in (8, 1, 70)]
    _, text = await check(*servers)
    assert text.count("larger than its target") == 1 and "missing: SPECTRE_TARGET" in text


async def test_a_server_is_not_its_own_drafter(check, lookalikes):
    server = await lookalikes(plugin=True)
    status, text = await check(server, server)
    assert status == 1 and "it is its own drafter" in text


@pytest.mark.parametrize(
    ("tail", "target"),
    [
        ({"model_path": "m-8B"}, {"model_path": "m-7B"}),
        ({"model_path": "m-1B"}, {"model_path": "MiniMax-Text-1M"}),
        ({"model_path": "stablelm-2-1_6b"}, {"model_path": "stablelm-3b"}),
        ({"model_path": "m-1B"}, {"model_path": "deepseek-ai/DeepSeek-V3"}),
        (on_gpus(9.0, device="cpu"), on_gpus(1.0, device="cpu")),
        (on_gpus(2.0, model_path="after-300B-tokens"), on_gpus(16.0, model_path="m-8B")),
        ({"model_path": "/a\0b", "internal_states": 3, "tp_size": "x"}, on_gpus(-1.0)),
    ],
)
def test_doubtful_sizes_are_no_fault(tail, target):
    assert size_of(tail, {}).excess_over(size_of(target, {"data": [None]})) is None


async def test_a_tails_hazards_are_printed(check, lookalikes):
    target = await lookalikes(plugin=True)
    status, text = await check(target, await lookalikes(enable_priority_scheduling=True))
    (hazard,) = [line for line in text.splitlines() if "- hazard: " in line]
    assert status == 0 and "--disable-priority-preemption" in hazard


async def test_answers_do_not_pass_where_none_was_compared(check, lookalikes):
    status, text = await check(await lookalikes(), flags=["--answers"])
    assert status == 1 and "missing: SPECTRE_TARGET=1" in text and "not tested" in text
    status, text = await check(await lookalikes(plugin=True), flags=["--answers"])
    assert status == 1 and "not tested: on the target, /v1/chat/completions answered 404" in text


@pytest.mark.parametrize(
    ("named", "flags", "said"),
    [
        ("{a: {urls: 1}}", [], "no model in the config gets drafts"),
        ("{a: {urls: 1, drafters: b, shadow: 5%}, b: {urls: 2}}", [], "no model in the config"),
        ("{a: {urls: 1, lookup: on}, b: {urls: 2, lookup: on}}", ["--reference", "3"], "one model"),
    ],
)
def test_answers_need_one_kind_of_target(named, flags, said, tmp_path, capsys):
    (file := tmp_path / "c.yaml").write_text(f"models: {named}")
    assert main(["check", "--config", str(file), "--answers", *flags]) == 1
    assert said in capsys.readouterr().err


async def test_a_drafter_that_cannot_be_translated_for_is_a_fault(full_check, lookalikes):
    status, text = await full_check(await lookalikes(plugin=True), await lookalikes(vocabulary=2))
    assert status == 1 and "that of target cannot be loaded" in text


async def test_other_special_tokens_are_named(full_check, lookalikes, tmp_path):
    servers = []
    for name in ("<|User|>", "<|im_start|>"):
        tokenizer = Tokenizer(models.WordLevel({"b": 0, "a": 1}, unk_token="a"))
        tokenizer.add_special_tokens([name])
        (folder := tmp_path / name.strip("<|>")).mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        servers.append(await lookalikes(plugin=True, model_path=str(folder)))
    status, text = await full_check(*servers)
    assert status == 0 and "id 2 is '<|User|>' in the target and '<|im_start|>' in the" in text
