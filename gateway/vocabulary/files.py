"""Finds a tokenizer's files and reads them.

This runs as a child process: the libraries hold the GIL while they read, and keep far more memory
than the pieces take, which are all that most gateways need.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import msgspec

from spectre.engine_patches.protocol import FINGERPRINT_TEXT, fingerprint
from spectre.gateway.vocabulary.base import ANCHOR, VocabularyError
from spectre.gateway.vocabulary.encoders import NAMED, PATTERNS, Encoder, open_encoder

TOKENIZERS = ("tokenizer.json", "tiktoken.model", "*.tiktoken")
SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
MAX_TOKENS = 1 << 21


class Wanted(msgspec.Struct, frozen=True):
    source: str
    fingerprint: str | None
    download: bool


class Found(msgspec.Struct, frozen=True):
    encoder: tuple[str, str, dict[str, int]]  # the arguments of open_encoder
    pieces: tuple[bytes, ...]
    special: frozenset[int]
    added: frozenset[int]
    start: tuple[int, ...]
    end: int | None
    anchor: tuple[int, ...]
    template: str | None
    names: dict[str, str]  # the template's variables, such as bos_token


def read(wanted: Wanted) -> Found:
    source = wanted.source
    settings: dict[str, Any] = {}
    if not source.startswith(NAMED):
        path = _locate(source, wanted.download)
        source, settings = str(path), _settings(path.parent)
    added = {t["content"]: int(i) for i, t in settings.get("added_tokens_decoder", {}).items()}
    encoder, pattern = _matching(source, added, wanted.fingerprint)
    pieces, special = encoder.pieces(), encoder.special()
    if not 0 <= max(pieces, default=-1) < MAX_TOKENS:
        raise VocabularyError(f"it has no tokens, or ids past {MAX_TOKENS}")
    names = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    end = names.get("eos_token", "<|endoftext|>").encode()
    spaced = b"".join(pieces[token] for token in encoder.encode("a")) == b" a"
    return Found(
        encoder=(source, pattern, added),
        pieces=tuple(pieces.get(token, b"") for token in range(max(pieces) + 1)),
        special=frozenset(special),
        added=frozenset(encoder.added()),
        start=tuple(encoder.start()),
        end=next((token for token in special if pieces[token] == end), None),
        anchor=tuple(encoder.encode(ANCHOR)) if spaced else (),
        template=settings.get("chat_template"),
        names=names,
    )


def _matching(source: str, added: dict[str, int], expected: str | None) -> tuple[Encoder, str]:
    for pattern in ("",) if source.startswith(NAMED) or source.endswith(".json") else PATTERNS:
        encoder = open_encoder(source, pattern, added)
        if expected in (None, fingerprint(encoder.encode(FINGERPRINT_TEXT))):
            return encoder, pattern
    raise VocabularyError(
        "it gives other token ids than the engine does: name the served model's own, or none"
    )


def _locate(source: str, download: bool) -> Path:
    path = Path(source).expanduser().absolute()
    if path.is_file():
        if path.suffix not in (".json", ".tiktoken") and path.name != "tiktoken.model":
            raise VocabularyError("expected a tokenizer.json, a .tiktoken file or a tiktoken.model")
        return path
    if not path.is_dir():
        if source.startswith(("/", ".", "~")) or source.endswith((".json", ".tiktoken", ".model")):
            raise VocabularyError("there is no such file or folder")
        path = _snapshot(source, download)
    for name in TOKENIZERS:
        for found in sorted(path.glob(name)):
            return found
    raise VocabularyError(f"it holds none of {', '.join(TOKENIZERS)}")


def _snapshot(name: str, download: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    for file in TOKENIZERS[:2]:
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return Path(cached).parent
    if not download:
        raise VocabularyError("it is not in the hub cache")
    try:
        return Path(snapshot_download(name, allow_patterns=[*TOKENIZERS, SETTINGS, TEMPLATE]))
    except Exception as error:  # the hub's client raises those of several libraries
        raise VocabularyError(
            f"it cannot be downloaded ({type(error).__name__}): check the name, HF_TOKEN and the"
            " network"
        ) from None


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError):
        settings = json.loads((folder / SETTINGS).read_bytes())
    with contextlib.suppress(FileNotFoundError):
        settings["chat_template"] = (folder / TEMPLATE).read_text(encoding="utf-8")
    if isinstance(several := settings.get("chat_template"), list):
        settings["chat_template"] = {t["name"]: t["template"] for t in several}.get("default")
    return settings


def read_or_explain(wanted: Wanted) -> Found | str:
    """Returns what it found, or the reason why not."""
    try:
        return read(wanted)
    except VocabularyError as error:
        return str(error)
    except Exception as error:  # `tokenizers` raises nothing narrower
        cause = str(error).strip().partition("\n")[0][:200]
        return f"it cannot be read ({type(error).__name__}: {cause})"
