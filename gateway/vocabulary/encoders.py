"""The two tokenizer libraries behind one interface. Each is imported only when it is used."""

import base64
import json
import re
from collections.abc import Mapping
from pathlib import Path

from spectre.gateway.vocabulary.base import VocabularyError

NAMED = "tiktoken:"

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# A rank file does not say how text is split into words. These are the ways of cl100k (and
# Llama 3), Qwen, o200k and GPT-2.
PATTERNS = (
    rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
)


class Tokenizers:
    def __init__(self, path: str) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(path)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens, and reads those that are written out. Releases the GIL."""
        return list(self._tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)

    def pieces(self) -> dict[int, bytes]:
        decoder = json.dumps(json.loads(self._tokenizer.to_str())["decoder"])
        spell = _byte_level if '"ByteLevel"' in decoder else _metaspace
        pieces = {i: spell(name) for name, i in self._tokenizer.get_vocab(False).items()}
        for token, added in self._tokenizer.get_added_tokens_decoder().items():
            plain = added.special or spell is _byte_level
            pieces[token] = added.content.encode() if plain else spell(added.content)
        return pieces

    def special(self) -> set[int]:
        return {i for i, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}

    def added(self) -> set[int]:
        """The special tokens, and others that are matched before a text is split into words."""
        return set(self._tokenizer.get_added_tokens_decoder())

    def start(self) -> list[int]:
        framed = self._tokenizer.encode("a", add_special_tokens=True)
        return list(framed.ids[: [*framed.special_tokens_mask, 0].index(0)])


class Tiktoken:
    def __init__(self, source: str, pattern: str, added: Mapping[str, int]) -> None:
        try:
            import tiktoken
        except ImportError:
            raise VocabularyError("it needs tiktoken: install spectre-gateway[tiktoken]") from None
        if source.startswith(NAMED):
            self._encoding = tiktoken.get_encoding(source.removeprefix(NAMED))
            return
        # tiktoken's own reader keeps a copy of the file under its path, which goes stale.
        lines = (line.split() for line in Path(source).read_bytes().splitlines() if line)
        ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
        if any(bytes([byte]) not in ranks for byte in range(256)):
            raise VocabularyError("a rank file needs a token for each of the 256 bytes")
        self._encoding = tiktoken.Encoding(
            source, pat_str=pattern, mergeable_ranks=ranks, special_tokens=dict(added)
        )

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode(text, allowed_special="all")

    def pieces(self) -> dict[int, bytes]:
        encoding = self._encoding
        names = (name.encode() for name in encoding.special_tokens_set)
        return {encoding.encode_single_token(p): p for p in (*encoding.token_byte_values(), *names)}

    def special(self) -> set[int]:
        return set(map(self._encoding.encode_single_token, self._encoding.special_tokens_set))

    def added(self) -> set[int]:
        return self.special()

    def start(self) -> list[int]:
        return []


Encoder = Tokenizers | Tiktoken


def open_encoder(source: str, pattern: str, added: Mapping[str, int]) -> Encoder:
    """`pattern` and `added` are what a rank file lacks."""
    return Tokenizers(source) if source.endswith(".json") else Tiktoken(source, pattern, added)


# Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on.
_HIDDEN = (*range(33), *range(127, 161), 173)
_BYTES = {256 + index: byte for index, byte in enumerate(_HIDDEN)}


def _byte_level(name: str) -> bytes:
    try:
        return name.translate(_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return name.encode()


def _metaspace(name: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    return name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
