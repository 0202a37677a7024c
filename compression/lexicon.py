"""What the methods need to know of each token id, in tables that numpy can index."""

import time
from collections.abc import Iterable, Sequence

import numpy as np

SPECIAL = 1
LINE = 2  # ends a sentence, whatever follows
STOP = 4  # ends a sentence if a space follows
SPACED = 8  # starts with white space
PARTIAL = 16  # starts inside a character
ASKS = 32
NEWLINE = 64

_CLOSERS = b" \"')]*"
_WIDE_STOPS = tuple(mark.encode() for mark in "\u3002\uff01\uff1f\u061f\u0964")
_WIDE_ASKS = tuple(mark.encode() for mark in "\uff1f\u061f")
_NOT_IN_WORDS = bytes(byte for byte in range(128) if not chr(byte).isalnum())


class Lexicon:
    """A vocabulary: the bytes of each id, and the ids that are special. Build it once."""

    def __init__(self, pieces: Sequence[bytes], special: Iterable[int] = ()) -> None:
        self.pieces = pieces
        # One more entry stands for all ids beyond the table: models pad their vocabularies.
        self.flags = np.zeros(len(pieces) + 1, np.uint8)
        self.terms = np.zeros(len(pieces) + 1, np.int32)  # equal but for case and spaces; 0: none
        words = {b"": 0}
        for token, piece in enumerate(pieces):
            self.flags[token] = _flags(piece)
            word = piece.strip(_NOT_IN_WORDS).lower()
            self.terms[token] = words.setdefault(word, len(words))
            if token % 256 == 255:
                time.sleep(1e-5)  # hands over the GIL, to an event loop in another thread
        inside = [token for token in special if 0 <= token < len(pieces)]
        self.flags[inside], self.terms[inside] = SPECIAL, 0


def _flags(piece: bytes) -> int:
    if not piece:
        return PARTIAL
    flags = SPACED if piece[:1].isspace() else PARTIAL if piece[0] & 0xC0 == 0x80 else 0
    end = piece.rstrip(_CLOSERS)
    if b"\n" in piece:
        flags |= LINE | NEWLINE
    elif end.endswith(_WIDE_STOPS):
        flags |= LINE
    elif end.endswith((b".", b"!", b"?")):
        flags |= STOP
    return flags | ASKS if b"?" in piece or end.endswith(_WIDE_ASKS) else flags
