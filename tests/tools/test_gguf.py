import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from spectre.gateway.tools.demo.gguf import convert
from spectre.gateway.tools.terminal import ToolError

CONFIG = {
    "model_type": "llama",
    "vocab_size": 6,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500},
}
SHAPES = {
    "model.embed_tokens.weight": (6, 32),
    "model.norm.weight": (32,),
    "model.layers.0.self_attn.k_proj.weight": (16, 32),
    "model.layers.0.mlp.down_proj.weight": (32, 48),
}
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.uniform(-1, 1, shape).astype(np.float16) for name, shape in SHAPES.items()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = {"eos_token": "<end>", "chat_template": "{{ messages }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(WEIGHTS, folder / "model.safetensors")
    return folder


def test_the_file_holds_the_weights_the_tokens_and_the_template(folder):
    reader = gguf.GGUFReader(convert(folder))
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert fields["tokenizer.ggml.tokens"] == ["a", "b", "ab", "<end>", "[PAD4]", "[PAD5]"]
    assert fields["tokenizer.ggml.token_type"][3] == gguf.TokenType.CONTROL
    assert fields["tokenizer.ggml.merges"] == ["a b"]
    assert fields["tokenizer.ggml.eos_token_id"] == 3
    assert fields["tokenizer.chat_template"] == "{{ messages }}"
    assert fields["llama.rope.freq_base"] == 500

    tensors = {tensor.name: tensor for tensor in reader.tensors}
    keys = tensors["blk.0.attn_k.weight"]
    assert keys.tensor_type.name == "Q8_0"
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == "F32"  # 48 is no whole block
    rows = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    expected = WEIGHTS["model.layers.0.self_attn.k_proj.weight"][rows]
    assert np.abs(gguf.dequantize(keys.data, keys.tensor_type) - expected).max() < 0.005


def test_it_is_made_again_only_when_the_model_changes(folder, tmp_path):
    first = convert(folder)
    inode = first.stat().st_ino
    assert first.parent == tmp_path / "cache/spectre"
    assert convert(folder).stat().st_ino == inode
    (folder / "config.json").write_text(json.dumps(CONFIG | {"rms_norm_eps": 0.001}))
    assert convert(folder) != first


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", CONFIG | {"model_type": "gpt2"}, "its architecture is gpt2"),
        ("config.json", CONFIG | {"rope_parameters": {"rope_type": "yarn"}}, "scales its rotary"),
        ("config.json", {"model_type": "llama"}, "lacks 'num_attention_heads'"),
        ("tokenizer.json", {"model": {}}, "not a byte-level BPE"),
        ("model.safetensors", "no weights", "cannot convert"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_file(folder, tmp_path, file, content, message):
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(ToolError, match=message):
        convert(folder)
    assert not list((tmp_path / "cache/spectre").iterdir())
