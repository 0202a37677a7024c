"""The few things that routing needs from a body. The body itself is never changed."""

import json
import re
import zlib
from typing import Any

import msgspec
from msgspec import Raw

MAX_PREFIX = 64 << 10
_MAX_VALUE = 4096  # of a name, an id or a number
_MAX_LENIENT = 4 << 20  # Python's parser builds every object: some 25 times the text at worst
_MAX_PREDICTION = 256 << 10
_MAX_INFLATED = 16 << 20
_ABSENT = Raw()
_FORM_MODEL = re.compile(
    rb'^content-disposition:[^\r\n]{0,100}; *name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n'
    rb"([^\r\n]{1,1024})\r\n--",
    re.IGNORECASE | re.MULTILINE,
)


class Envelope(msgspec.Struct, frozen=True, gc=False):
    model: str | None = None
    prefix: bytes = b""  # the start of the prompt, as the client wrote it
    previous_response: str | None = None
    priorities: tuple[Any, ...] = ()
    opaque: bool = False  # an engine might read what we could not
    prediction: str = ""  # OpenAI's predicted output


class _Fields(msgspec.Struct, gc=False):
    """Raw fields are checked and skipped, not built, so a large body costs one fast pass."""

    model: Raw = _ABSENT
    previous_response_id: Raw = _ABSENT
    priority: Raw = _ABSENT
    parameters: Raw = _ABSENT  # Vertex AI's route has the priority in here
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    prompt: Raw = _ABSENT
    input: Raw = _ABSENT
    text: Raw = _ABSENT
    input_ids: Raw = _ABSENT
    prediction: Raw = _ABSENT


class _Part(msgspec.Struct):
    text: str = ""


class _Prediction(msgspec.Struct):
    content: str | list[_Part]


_decode = msgspec.json.Decoder(_Fields).decode


def peek(body: bytes, content_type: str, encoding: str | None) -> Envelope:
    if not body:
        return Envelope()
    try:
        if encoding and encoding.lower() != "identity":
            body = _inflate(body)
        if body.startswith(b"--") and content_type.lower().startswith("multipart/"):
            return Envelope(_form_model(body))
        try:
            return _envelope(_decode(body))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _lenient(body)
    except (RecursionError, ValueError, msgspec.DecodeError, zlib.error):
        return Envelope(opaque=True)


def _inflate(body: bytes) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib
    inflated = inflater.decompress(body, _MAX_INFLATED)
    if not inflater.eof or inflater.unused_data:
        raise ValueError("too large, cut short, or several members")
    return inflated


def _form_model(body: bytes) -> str | None:
    # Clients put the field before or after the file; a pattern is too slow for what lies between.
    found = _FORM_MODEL.search(body, 0, MAX_PREFIX) or _FORM_MODEL.search(body[-MAX_PREFIX:])
    return found[1].decode(errors="replace") if found else None


def _lenient(body: bytes) -> Envelope:
    """Engines use Python's parser, which also takes NaN, a byte-order mark and UTF-16."""
    if b"{" not in body[:_MAX_VALUE] and body[:_MAX_VALUE].strip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff"):
        return Envelope()
    if len(body) > _MAX_LENIENT:
        return Envelope(opaque=True)
    try:
        fields = json.loads(body)
    except (json.JSONDecodeError, UnicodeDecodeError):
        return Envelope()
    if not isinstance(fields, dict):
        return Envelope()
    wanted = (name for name in _Fields.__struct_fields__ if name in fields)
    return _envelope(_Fields(**{name: Raw(json.dumps(fields[name])) for name in wanted}))


def _envelope(fields: _Fields) -> Envelope:
    claims = [fields.priority] if fields.priority else []
    if fields.parameters and memoryview(fields.parameters)[0] == ord("{"):
        claims.append(_decode(fields.parameters).priority)
    priorities = tuple(c for c in map(_value, claims) if c is not None) if claims else ()
    prompt = fields.messages or fields.prompt or fields.input or fields.text or fields.input_ids
    prefix = bytes(memoryview(prompt)[:MAX_PREFIX])
    if preamble := fields.system or fields.instructions:
        prefix = (bytes(memoryview(preamble)[:MAX_PREFIX]) + prefix)[:MAX_PREFIX]
    previous = _text(fields.previous_response_id) if fields.previous_response_id else None
    predicted = _prediction(fields.prediction) if fields.prediction else ""
    return Envelope(_text(fields.model), prefix, previous, priorities, False, predicted)


def _prediction(raw: Raw) -> str:
    """Only a hint, so one that is too long or malformed is left to the engine to judge."""
    if len(raw) > _MAX_PREDICTION:
        return ""
    try:
        content = msgspec.json.decode(raw, type=_Prediction).content
    except (msgspec.DecodeError, UnicodeDecodeError):
        return ""
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _value(raw: Raw) -> Any:
    if not raw:
        return None
    if len(raw) > _MAX_VALUE:
        return "(too long)"
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        return json.loads(bytes(raw))


def _text(raw: Raw) -> str | None:
    value = _value(raw)
    return value if isinstance(value, str) and value else None
