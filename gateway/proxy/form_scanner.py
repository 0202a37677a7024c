"""Picks fields out of a form that is fed in windows."""

import logging
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

_MAX_HEADER = 8 << 10  # of one part

# It logs each malformed form, with some of the client's bytes.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


class MultipartScanner:
    """With the parser of the engines' web framework. `limits` has the names to find, and how many
    bytes of each value to keep; a longer value is kept one byte beyond."""

    def __init__(self, boundary: bytes, limits: Mapping[str, int]) -> None:
        self.values: dict[str, bytes] = {}  # the last of a repeated name
        self._limits = limits
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        self._name = ""
        self._value = b""
        self._ended = False
        self._parser: MultipartParser | None = None  # None after a fault
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_part_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except FormParserError:  # the boundary is too long
            return

    def feed(self, window: bytes) -> None:
        if self._parser and not self._ended:
            try:
                self._parser.write(window)
            except ValueError:
                self._parser = None

    def finish(self) -> bool:
        """Whether the form was whole. `values` has those before any fault."""
        return self._ended

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name = (self._header_name + data[start:end])[:_MAX_HEADER]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]
        if len(self._header_value) > _MAX_HEADER:
            raise FormParserError("a part's header is too long")

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        is_file = b"filename" in options
        self._name = "" if is_file else options.get(b"name", b"").decode("latin-1")
        self._disposition = self._value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if limit := self._limits.get(self._name):
            self._value = (self._value + data[start:end])[: limit + 1]

    def _on_part_end(self) -> None:
        if self._name in self._limits:
            self.values[self._name] = self._value

    def _on_end(self) -> None:
        self._ended = True


class UrlencodedScanner:
    """The same for `a=b&c=d`."""

    def __init__(self, limits: Mapping[str, int]) -> None:
        self.values: dict[str, bytes] = {}
        self._limits = limits
        self._longest = 3 * (max(limits.values()) + 64)  # of a name and a value, all escaped
        self._field = b""

    def feed(self, window: bytes) -> None:
        *whole, rest = (self._field + window).split(b"&")
        self._field = rest[: self._longest]
        for field in filter(None, whole):
            raw_name, _, value = field.replace(b"+", b" ").partition(b"=")
            name = unquote_to_bytes(raw_name).decode("latin-1")
            if name in self._limits:
                self.values[name] = unquote_to_bytes(value)[: self._limits[name] + 1]

    def finish(self) -> bool:
        self.feed(b"&")
        return True


def form_scanner(
    content_type: str, limits: Mapping[str, int]
) -> MultipartScanner | UrlencodedScanner | None:
    """None if the type is not a form's."""
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "multipart/form-data":
        header = content_type.encode(errors="surrogateescape")[:_MAX_HEADER]
        return MultipartScanner(parse_options_header(header)[1].get(b"boundary", b""), limits)
    if media_type == "application/x-www-form-urlencoded":
        return UrlencodedScanner(limits)
    return None
