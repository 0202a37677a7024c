"""What the plugin refuses to start with."""

from types import SimpleNamespace

import pytest

from tests.engine.servers import PLUGIN, SMALL, Engine


def test_a_setting_that_cannot_work_stops_the_engine_by_name(new_log):
    with Engine(SMALL, *PLUGIN, "--tokenizer-worker-num", 2, log=new_log("refused")) as engine:
        assert engine.process.wait(500) != 0
    assert "SPECTRE does not work with --tokenizer-worker-num above 1" in engine.output()


@pytest.mark.parametrize("width", [1, 65])
def test_a_width_out_of_range(width):
    from spectre.engine_patches.sglang_plugin.arguments import settle

    with pytest.raises(ValueError, match="--speculative-num-draft-tokens from 2 to 64"):
        settle(SimpleNamespace(speculative_num_draft_tokens=width))


def test_the_forward_pass_has_its_hooks_checked_too(monkeypatch):
    from sglang.srt.model_executor.model_runner import ModelRunner

    from spectre.engine_patches.sglang_plugin import arguments

    monkeypatch.delattr(ModelRunner, "max_decode_logits_rows")
    arguments._check_hooks(SimpleNamespace(speculative_algorithm=None), lambda _: None)
    with pytest.raises(RuntimeError, match=r"which lacks \S+max_decode_logits_rows\."):
        arguments._check_hooks(SimpleNamespace(speculative_algorithm="spectre"), lambda _: None)


def test_a_missing_hook_is_named_and_another_version_is_warned_of(monkeypatch, caplog):
    from sglang.srt.layers import sampler

    from spectre.engine_patches import patching
    from spectre.engine_patches.sglang_plugin import hooks

    monkeypatch.setattr(patching, "version", lambda _: "9.9")
    hooks.check()
    assert "this is 9.9" in caplog.text
    monkeypatch.delattr(sampler, "apply_custom_logit_processor")
    with pytest.raises(RuntimeError, match=r"9\.9, which lacks \S+apply_custom_logit_processor\."):
        hooks.check()


def test_dp_attention_needs_sglangs_gather(new_log):
    flags, env = ("--tp-size", 3, "--attn-dp-size", 3), {"SGLANG_SCHEDULER_SKIP_ALL_GATHER": "1"}
    with Engine(SMALL, *PLUGIN, *flags, log=new_log("refused"), env=env) as engine:
        assert engine.process.wait(500) != 0
    assert "SPECTRE does not work with SGLANG_SCHEDULER_SKIP_ALL_GATHER" in engine.output()
