"""Finds a model in a folder or on the hub, and tells its size before its weights are fetched."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.gateway.tools.terminal import ToolError, log

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
WEIGHTS = "model.safetensors"
MAX_CONTEXT = 4096


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path  # or a GGUF file
    config: dict[str, Any]
    stored_bytes: int
    missing: tuple[str, ...] = ()  # weight files still on the hub

    @property
    def context(self) -> int:
        return min(MAX_CONTEXT, self._size("max_position_embeddings", "n_positions") or MAX_CONTEXT)

    @property
    def vocab_size(self) -> int:
        return self._size("vocab_size")

    @property
    def head_size(self) -> int:
        heads = self._size("num_attention_heads", "n_head") or 1
        return self._size("head_dim") or self._size("hidden_size", "n_embd") // heads

    def memory(self, dtype: str, kv_tokens: int) -> int:
        """Bytes of weights and KV pool."""
        stored = self.config.get("dtype") or self.config.get("torch_dtype") or "float32"
        growth = DTYPE_BYTES[dtype] / DTYPE_BYTES.get(str(stored), 2)
        quantized = "quantization_config" in self.config or self.folder.is_file()
        weights = self.stored_bytes * (1 if quantized else growth)
        return round(weights) + self.kv_bytes(dtype, kv_tokens)

    def kv_bytes(self, dtype: str, tokens: int) -> int:
        heads = self._size("num_key_value_heads", "num_attention_heads", "n_head") or 1
        layer = 2 * heads * self.head_size * DTYPE_BYTES[dtype]
        return tokens * layer * self._size("num_hidden_layers", "n_layer")

    def _size(self, *keys: str) -> int:
        config = self.config.get("text_config") or self.config
        return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def find(name: str) -> Model:
    """Fetches only the configuration and the tokenizer, and nothing for a model already cached."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        weights = list(folder.glob("*.safetensors")) or list(folder.glob("*.bin"))
        config = _json(folder / "config.json")
        if not weights:
            raise ToolError(f"{folder} holds no weights (*.safetensors or *.bin)")
        return Model(name, folder.resolve(), config, sum(path.stat().st_size for path in weights))
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise ToolError(f"{name} is not a folder")
    with _hub(name) as hub:
        cached = hub.try_to_load_from_cache(name, "config.json")
        folder = Path(cached).parent if isinstance(cached, str) else folder
        if not isinstance(cached, str) or _missing(folder) or not _has_tokenizer(folder):
            log(f"Fetching the configuration of {name}")
            folder = Path(
                hub.snapshot_download(name, allow_patterns=SMALL_FILES, ignore_patterns="*/*")
            )
        config, missing = _json(folder / "config.json"), _missing(folder)
        sizes = [
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=folder.name)).size or 0
            if file in missing
            else (folder / file).stat().st_size
            for file in _weight_files(folder)
        ]
    return Model(name, folder, config, sum(sizes), missing)


def download(model: Model) -> None:
    for file in model.missing:  # one by one, in this thread, where Ctrl-C can stop it
        log(f"Downloading {file} of {model.name} ({model.stored_bytes / 1e9:.1f} GB in all)")
        with _hub(model.name) as hub:
            hub.hf_hub_download(model.name, file, revision=model.folder.name)


def _weight_files(folder: Path) -> list[str]:
    index = folder / f"{WEIGHTS}.index.json"
    return sorted(set(_json(index)["weight_map"].values())) if index.exists() else [WEIGHTS]


def _missing(folder: Path) -> tuple[str, ...]:
    return tuple(file for file in _weight_files(folder) if not (folder / file).exists())


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def _json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ToolError(f"cannot read {path}: {reason}. Is it a Transformers model?") from None
    if not isinstance(value, dict):
        raise ToolError(f"{path} is not a JSON object")
    return value


@contextlib.contextmanager
def _hub(name: str) -> Iterator[Any]:
    import huggingface_hub  # comes with `tokenizers`

    try:
        yield huggingface_hub
    except ToolError:
        raise
    except Exception as error:  # the hub's, its HTTP library's or the disk's: no common base
        raise ToolError(
            f"cannot get {name} from the model hub, and it is not a folder. It needs safetensors"
            f" weights, and HF_TOKEN if it is gated. {type(error).__name__}: {error}"
        ) from None
