"""The library's front door: a long prompt in, a shorter one out, as token ids or as text."""

import re
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from . import ends, query
from .lexicon import Lexicon
from .prompt import Mask, Prompt

__all__ = ["Lexicon", "Method", "shorten", "shorten_text"]

# Given a prompt that is over the budget, marks the tokens to keep.
Select = Callable[[Prompt, int], Mask]
Method = Literal["auto", "head_tail", "query"] | Select

# A chat marker such as <|im_start|>, a CJK character, a word, or any other character.
_WORDS = re.compile(r"(<\|\w{1,32}\|>)|[\u3040-\u9fff]| ?[^\W\u3040-\u9fff]{1,32}| ?[^\s<]|\n+|.")


def shorten(
    tokens: Sequence[int], budget: int, lexicon: Lexicon, method: Method = "auto"
) -> "array[int]":
    """At most `budget` of the tokens, in their order."""
    select = method if callable(method) else _METHODS.get(method)
    if select is None:
        raise ValueError(f"the method must be one of {', '.join(_METHODS)}, not {method!r}")
    if budget < 0:
        raise ValueError(f"the budget cannot be negative: {budget}")
    ids = np.asarray(tokens, np.int64)
    if len(ids) > budget:
        ids = ids[select(Prompt(tokens, lexicon), budget)] if budget else ids[:0]
    return array("q", ids.tobytes())


def shorten_text(text: str, budget: int, method: Method = "auto", tokenizer: Any = None) -> str:
    """The budget counts the tokens of a `tokenizers.Tokenizer`, or else words and marks."""
    if tokenizer is None:
        matches = list(_WORDS.finditer(text))
        pieces, special = [m[0] for m in matches], {m[0] for m in matches if m[1]}
    else:
        # Offsets spare us each kind of tokenizer's own spelling of bytes and spaces.
        encoding = tokenizer.encode(text, add_special_tokens=False)
        cuts = [0, *(end for _, end in encoding.offsets[:-1]), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        marked = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        special = {piece for piece, i in zip(pieces, encoding.ids, strict=False) if i in marked}
    table = list(dict.fromkeys(pieces))
    ids = {piece: token for token, piece in enumerate(table)}
    lexicon = Lexicon(
        [piece.encode(errors="replace") for piece in table], map(ids.__getitem__, special)
    )
    kept = shorten([ids[piece] for piece in pieces], budget, lexicon, method)
    return "".join(table[token] for token in kept)


def _auto(prompt: Prompt, budget: int) -> Mask:
    """By query, but for a conversation's short turn, which head and tail finds in the cache."""
    start, end = prompt.last_body()
    turn = np.count_nonzero(prompt.ends > prompt.bodies) > 2 and end - start < budget // 2
    return ends.select(prompt, budget) if turn else query.select(prompt, budget)


_METHODS: dict[str, Select] = {"auto": _auto, "head_tail": ends.select, "query": query.select}
