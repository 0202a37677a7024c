"""Made-up conversations in a vocabulary of whole words."""

import random
import re
from array import array

from spectre.compression.lexicon import Lexicon
from spectre.gateway.vocabulary.base import Vocabulary

TEMPLATES = {
    "chatml": lambda role: (f"<|im_start|>{role}\n", "<|im_end|>\n"),
    "llama": lambda role: (f"<|start|>{role}<|end|>\n", "<|eot|>"),
    "markers": lambda role: (f"<|{role}|>", "<|eos|>" if role == "assistant" else ""),
    "thinking": lambda role: (
        f"<|im_start|>{role}\n"
        + ("<|think|>\nw1 w2 w3 w4 w5 w6 w7<|thought|>" if role == "assistant" else ""),
        "<|im_end|>\n",
    ),
}
MARKERS = "im_start im_end start end eot eos system user assistant think thought"
SPECIAL = [f"<|{name}|>" for name in MARKERS.split()]
WORDS = [f"w{n}" for n in range(400)]
OTHERS = "system user assistant The the vault code is What what Find it opens with 7 4 2"
TABLE = [*SPECIAL, "\n", ".", "?", *(s + w for w in WORDS + OTHERS.split() for s in ("", " "))]
IDS = {piece: token for token, piece in enumerate(TABLE)}
PIECES = [piece.encode() for piece in TABLE]
LEXICON = Lexicon(PIECES, range(len(SPECIAL)))
VOCABULARY = Vocabulary(PIECES, frozenset(range(len(SPECIAL))), tokenize=None, render=None)

QUESTION, ANSWER = " What is the vault code?", " The vault code is 7 4 2."


def encode(text):
    return array("q", (IDS[piece] for piece in re.findall(r"<\|\w+\|>| ?\w+|\S|\n", text)))


def decode(ids):
    return "".join(TABLE[token] for token in ids)


def prose(sentences, seed=0):
    rng = random.Random(seed)
    return "".join(
        f" {' '.join(rng.choices(WORDS, k=rng.randint(6, 14)))}." for _ in range(sentences)
    )


def chat(*bodies, template="chatml"):
    """The first is the system prompt, and then user and assistant take turns."""
    frame, text = TEMPLATES[template], ""
    for at, body in enumerate(bodies):
        opening, closing = frame("system" if at == 0 else "user" if at % 2 else "assistant")
        text += opening + body + closing
    return encode(text + frame("assistant")[0])


def haystack(sentences=300, question_first=False):
    text = prose(sentences // 2, 1) + ANSWER + prose(sentences // 2, 2)
    return chat(prose(2), QUESTION + text if question_first else text + QUESTION)


def is_subsequence(short, long):
    rest = iter(long)
    return all(token in rest for token in short)
