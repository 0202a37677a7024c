"""Picks top-level fields out of a JSON object that is fed in windows.

It follows quotes and brackets only, and builds nothing, so its time for a window and its memory are
bounded whatever the text holds. On every text that Python's `json` takes, the two agree.
"""

import codecs
import json
import re
from array import array
from collections.abc import Iterator, Mapping
from itertools import accumulate, compress, count

MAX_DEPTH = 1024  # orjson's, which SGLang uses; Python's own parser stops sooner

_SPACE = b" \t\r\n"
_MAX_KEY = 256  # holds any key that we look for, with every letter escaped
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)).difference(b"[{]}"))
_ONE_BRACKET = bytes.maketrans(b"{]}", b"[[[")
_SEPARATOR = re.compile(rb"[:,]")
_COLON, _COMMA = b":,"


class TooDeep(Exception):
    pass


class JsonScanner:
    """`limits` has the keys to find, and how many bytes of each value to keep. A longer value is
    kept a little beyond its limit, so that it shows. `inner` names one key whose value is scanned
    in turn, with the limits for that."""

    def __init__(
        self,
        limits: Mapping[str, int],
        inner: tuple[str, Mapping[str, int]] | None = None,
        any_case: bool = False,
    ) -> None:
        self.values: dict[str, bytes] = {}  # as JSON; the last of a repeated key
        self.inner: JsonScanner | None = None
        self.is_object = False
        self._limits = limits
        self._any_case = any_case
        self._inner_key = inner[0] if inner else None
        self._inner_limits = inner[1] if inner else {}
        self._inner_text = b""  # fed once for each window, however often its key repeats
        self._decoder: codecs.IncrementalDecoder | None = None
        self._started = False
        self._failed = False
        self._depth = 0
        self._in_string = False
        self._escaped = False  # the last window ended with the backslash of an escape
        self._key: str | None = None  # None while a key is being read
        self._kept = b""  # of the current key or value
        self._limit = _MAX_KEY

    def feed(self, window: bytes) -> None:
        """The first window tells the encoding: give it four bytes. Raises TooDeep."""
        if self._failed:
            return
        if not self._started:
            self._started = True
            if (encoding := json.detect_encoding(window)) != "utf-8":
                self._decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
        try:
            if self._decoder:
                window = self._decoder.decode(window).encode(errors="surrogatepass")
            self._scan(window)
        except ValueError:
            self._failed = True
        if self.inner and self._inner_text:
            self.inner.feed(self._inner_text)
            self._inner_text = b""

    def finish(self) -> bool:
        """Whether the text was one whole object. `values` has those before any fault."""
        if self._depth == 1 and self._key and not (self._failed or self._in_string):
            self._end_value()
        return self.is_object and not self._depth and not self._failed

    def _scan(self, text: bytes) -> None:
        if not self._depth:
            if not (text := text.lstrip(_SPACE)):
                return
            if self.is_object or not text.startswith(b"{"):
                raise ValueError("text outside the object")
            self.is_object = True
            self._depth = 1
            text = text[1:]
        start = 0
        for at in self._delimiters(self._blank_strings(text)):
            self._keep(text[start:at])
            start = at + 1
            if text[at] == _COLON:
                self._end_key()
            elif text[at] == _COMMA:
                self._end_value()
            else:
                if self._key is not None or self._kept:
                    self._end_value()
                return self._scan(text[start:])
        self._keep(text[start:])

    def _blank_strings(self, text: bytes) -> bytes:
        """The text with zeros for the contents of its strings."""
        if self._escaped and text:
            text = b"_" + text[1:]
            self._escaped = False
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._escaped = text.endswith(b"\\")
        if b'"' not in text:
            return b"" if self._in_string else text
        parts = text.split(b'"')
        strings = slice(0 if self._in_string else 1, None, 2)
        parts[strings] = map(bytes, map(len, parts[strings]))
        self._in_string ^= len(parts) % 2 == 0
        return b'"'.join(parts)

    def _delimiters(self, text: bytes) -> Iterator[int]:
        """The positions of the outer object's own colons, commas and closing bracket."""
        steps = array("b", text.translate(_DEPTH_STEPS, _NOT_BRACKETS))
        depths = list(accumulate(steps, initial=self._depth))  # of the runs between brackets
        least = min(depths)
        if least < 1:
            del depths[depths.index(0) + 1 :]
        if max(depths) > MAX_DEPTH:
            raise TooDeep
        self._depth = depths[-1]
        if least > 1:
            return
        runs = text.translate(_ONE_BRACKET).split(b"[")
        lengths = list(accumulate(map(len, runs), initial=0))
        for run in compress(count(), map((1).__eq__, depths)):
            start = lengths[run] + run
            for found in _SEPARATOR.finditer(runs[run]):
                yield start + found.start()
        if not self._depth:
            last = len(depths) - 1
            yield lengths[last] + last - 1

    def _keep(self, text: bytes) -> None:
        if not self._limit:
            if self._key == self._inner_key:
                self._inner_text += text
            return
        if not self._kept:
            text = text.lstrip(_SPACE)
        room = max(self._limit - len(self._kept), 0)
        self._kept += text[:room] + text[room:].lstrip(_SPACE)[:1]

    def _end_key(self) -> None:
        raw = self._kept.rstrip(_SPACE)
        if self._key is not None or not raw.startswith(b'"'):
            raise ValueError("a colon with no key before it")
        if len(raw) > _MAX_KEY:
            self._key = ""
        elif b"\\" in raw:
            self._key = json.loads(raw.decode("latin-1"))
        elif raw.count(b'"') == 2 and raw.endswith(b'"'):
            self._key = raw[1:-1].decode("latin-1")
        else:
            raise ValueError("a key that is not one string")
        if self._any_case:
            self._key = self._key.lower()
        self._kept = b""
        self._limit = self._limits.get(self._key, 0)
        if self._key == self._inner_key:
            self.inner = JsonScanner(self._inner_limits)
            self._inner_text = b""

    def _end_value(self) -> None:
        if self._key is None:
            raise ValueError("a key with no value")
        if self._limit:
            self.values[self._key] = self._kept.rstrip(_SPACE)
        self._key = None
        self._kept = b""
        self._limit = _MAX_KEY
