"""Writes a Transformers model of the Llama architecture as a GGUF file, for llama.cpp."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from spectre.gateway.tools.terminal import ToolError, log

VERSION = 1  # of what this module writes; part of the cached file's name
# llama.cpp knows pre-tokenizers by name; we tell them by their steps.
PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    ("Split", "ByteLevel"): "llama-bpe",
}


class _Unsupported(Exception):
    pass


def convert(folder: Path, precision: Literal["Q8_0", "F16"] = "Q8_0") -> Path:
    """The file is cached, and appears whole or not at all."""
    try:
        path = _cached_path(folder, precision)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                _write(folder, Path(scratch, path.name), precision)
                Path(scratch, path.name).replace(path)
            log(f"Wrote {path}")
    except ImportError as error:
        raise ToolError(f"making a GGUF file needs a package: pip install {error.name}") from None
    except (_Unsupported, OSError, ValueError, KeyError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ToolError(
            f"cannot convert {folder} to GGUF: {reason}. Convert it with llama.cpp's"
            " convert_hf_to_gguf.py, and pass the .gguf file"
        ) from None
    return path


def _cached_path(folder: Path, precision: str) -> Path:
    files = sorted(file.resolve() for file in folder.iterdir() if file.is_file())
    state = [VERSION, *((str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files)]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    return cache / "spectre" / f"{digest}-{precision}.gguf"


def _write(folder: Path, path: Path, precision: str) -> None:
    import gguf

    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config["vocab_size"])
    for name, weights in _tensors(folder, config):
        kind = gguf.GGMLQuantizationType[precision]
        if weights.ndim == 1 or weights.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: Any, config: dict[str, Any]) -> None:
    if config.get("model_type") != "llama":
        raise _Unsupported(f"its architecture is {config.get('model_type')}, not llama")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise _Unsupported("it scales its rotary embedding")
    if "quantization_config" in config or config.get("hidden_act", "silu") != "silu":
        raise _Unsupported("it is quantized already, or its activation is not SiLU")
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer: Any, folder: Path, size: int) -> None:
    import gguf

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    pre = tokenizer.get("pre_tokenizer") or {}
    steps = tuple(step.get("type") for step in pre.get("pretokenizers", [pre]))
    if steps not in PRE_TOKENIZERS or "merges" not in tokenizer["model"]:
        raise _Unsupported("its tokenizer is not a byte-level BPE of a known kind")
    kinds = gguf.TokenType
    known = {i: (text, kinds.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    for token in tokenizer.get("added_tokens", ()):
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        known[token["id"]] = token["content"], kind
    tokens = [known.get(i, (f"[PAD{i}]", kinds.UNUSED)) for i in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """In float32, under llama.cpp's names."""
    import gguf
    from gguf.utility import SafetensorsLocal

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"]}
    heads["k_proj"] = config.get("num_key_value_heads") or heads["q_proj"]
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise _Unsupported("it has no safetensors weights")
    for file in files:
        for name, tensor in SafetensorsLocal(file).tensors.items():
            if name.endswith("inv_freq"):
                continue
            new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if new_name is None or tensor.dtype not in ("F32", "F16", "BF16"):
                raise _Unsupported(f"llama.cpp has no place for {name} in {tensor.dtype}")
            kind = gguf.GGMLQuantizationType[tensor.dtype]
            weights = gguf.dequantize(tensor.mmap_bytes(), kind)
            if count := heads.get(name.split(".")[-2]):
                # Transformers rotates a head's two halves, and llama.cpp its neighbouring rows.
                weights = weights.reshape(count, 2, tensor.shape[0] // count // 2, -1).swapaxes(
                    1, 2
                )
            yield new_name, weights.reshape(tensor.shape)
