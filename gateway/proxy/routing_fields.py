"""The few things that routing needs from a body. The body itself is never changed."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Raw

from spectre.gateway.proxy.budget import Upload
from spectre.gateway.proxy.form_scanner import form_scanner
from spectre.gateway.proxy.json_scanner import MAX_DEPTH, JsonScanner, TooDeep
from spectre.gateway.proxy.windows import unreadable, windows

MAX_PREFIX = 64 << 10
MAX_AT_ONCE = 128 << 10  # msgspec reads this much in a few milliseconds, whatever its shape
TURN_SECONDS = 0.002  # of reading, for all bodies together, in one turn of the event loop
_MAX_VALUE = 4096  # of a name, an id or a number
_MAX_PREDICTION = 256 << 10
MAX_INFLATING = 4  # bodies at once. Each holds up to 12 MB: zstd's window, and one output
_ENCODING_HEADERS = ("Content-Encoding", "x-body-compressed")  # the second is SGLang's
_ABSENT = Raw()
_UNUSABLE = "(too long, or not a scalar)"


class RoutingFields(msgspec.Struct, frozen=True, gc=False):
    model: str | None = None
    prefix: bytes = b""  # the start of the prompt, as the client wrote it
    previous_response: str | None = None
    priorities: tuple[Any, ...] = ()
    prediction: str = ""  # OpenAI's predicted output


class _RawFields(msgspec.Struct, gc=False):
    """Raw fields are checked and skipped, not built."""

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


class _Part(msgspec.Struct, gc=False):
    text: str = ""


class _Prediction(msgspec.Struct):
    content: str | list[_Part]


_decode = msgspec.json.Decoder(_RawFields).decode
_JSON_LIMITS = {name: MAX_PREFIX for name in _RawFields.__struct_fields__ if name != "parameters"}
_JSON_LIMITS["prediction"] = _MAX_PREDICTION
_OLLAMA_LIMITS = _JSON_LIMITS | {"name": MAX_PREFIX}  # its older word for the model
_PARAMETERS = "parameters", {"priority": _MAX_VALUE}
_FORM_LIMITS = {"model": _MAX_VALUE, "priority": _MAX_VALUE}


class RoutingReader:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._inflating = asyncio.Semaphore(MAX_INFLATING)
        self._spent = 0.0  # on fast paths, since they last waited for the next turn

    async def read(self, request: web.BaseRequest, upload: Upload) -> RoutingFields:
        """Raises GatewayError for a body that an engine might read otherwise than we can."""
        if not upload.size:
            return RoutingFields()
        headers = request.headers
        encoded = _ENCODING_HEADERS[0] in headers or _ENCODING_HEADERS[1] in headers
        if upload.size <= MAX_AT_ONCE and not encoded:
            while self._spent > TURN_SECONDS:
                await asyncio.sleep(0)
            routing = self._fast_path(upload)
            if routing and (routing.model or not _is_for_ollama(request)):
                return routing
        encodings = [value for name in _ENCODING_HEADERS for value in headers.getall(name, ())]
        scan = _Scan(headers.get("Content-Type", ""), _is_for_ollama(request))
        remaining = windows(upload.pieces, encodings, upload.limit)
        async with self._inflating if encoded else contextlib.nullcontext():
            while await self._take_turn(scan, remaining):
                pass
        return scan.result()

    def _fast_path(self, upload: Upload) -> RoutingFields | None:
        start = perf_counter()
        try:
            return _read_strict_json(b"".join(upload.pieces))
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
        finally:
            self._spent += perf_counter() - start
            if self._spent > TURN_SECONDS:
                asyncio.get_running_loop().call_soon(setattr, self, "_spent", 0.0)

    async def _take_turn(self, scan: "_Scan", remaining: Iterator[bytes]) -> bool:
        """So that neither a large body nor many hold up the streams. True while more remains."""
        async with self._turn:
            await asyncio.sleep(0)
            deadline = perf_counter() + TURN_SECONDS
            for window in remaining:
                if window:
                    scan.feed(window)
                if perf_counter() >= deadline:
                    return True
        return False


def _is_for_ollama(request: web.BaseRequest) -> bool:
    return request.path.startswith("/api/")


def _read_strict_json(body: bytes) -> RoutingFields:
    """The fast path for the usual body, with the result that `_Scan` would have."""
    fields = _decode(body)
    if fields.parameters and memoryview(fields.parameters)[0] == ord("{"):
        return _from_raw(fields, _decode(fields.parameters).priority)
    return _from_raw(fields, _ABSENT)


class _Scan:
    """Reads a body as JSON whatever its type says, as some of the engines' routes do."""

    def __init__(self, content_type: str, to_ollama: bool) -> None:
        limits = _OLLAMA_LIMITS if to_ollama else _JSON_LIMITS
        self._json = JsonScanner(limits, _PARAMETERS, any_case=to_ollama)  # as Go reads keys
        self._form = form_scanner(content_type, _FORM_LIMITS)

    def feed(self, window: bytes) -> None:
        try:
            self._json.feed(window)
        except TooDeep:
            raise unreadable(f"its JSON is nested over {MAX_DEPTH} levels deep") from None
        if self._form:
            self._form.feed(window)

    def result(self) -> RoutingFields:
        """A malformed body goes to the model that it names before its fault, to be refused."""
        if self._json.finish():
            return self._of_json()
        if self._form:
            whole = self._form.finish()
            if self._form.values or (whole and not self._json.is_object):
                return _of_form(self._form.values)
        if self._json.is_object:
            routing = self._of_json()
            if not routing.model:
                raise unreadable("it is not valid JSON, and names no model before the fault")
            return routing
        if self._form:
            raise unreadable("its form is malformed, and names no model before the fault")
        return RoutingFields()

    def _of_json(self) -> RoutingFields:
        values = {key: Raw(value) for key, value in self._json.values.items()}
        name = values.pop("name", None)
        fields = _RawFields(**values)
        if name and bytes(fields.model) in (b"", b'""', b"null"):
            fields.model = name
        parameters = self._json.inner.values if self._json.inner else {}
        try:
            return _from_raw(fields, Raw(parameters.get("priority", b"")))
        except ValueError:
            raise unreadable("its model, priority or response id is not valid JSON") from None


def _of_form(values: dict[str, bytes]) -> RoutingFields:
    if max(map(len, values.values()), default=0) > _MAX_VALUE:
        raise unreadable(f"its model or priority is over {_MAX_VALUE} bytes long")
    texts = {name: value.decode(errors="replace") for name, value in values.items() if value}
    priorities = (texts["priority"],) if "priority" in texts else ()
    return RoutingFields(texts.get("model"), priorities=priorities)


def _from_raw(fields: _RawFields, inner_priority: Raw) -> RoutingFields:
    if len(fields.model) > _MAX_VALUE:
        raise unreadable(f"its model is over {_MAX_VALUE} bytes long")
    priorities: tuple[Any, ...] = ()
    if fields.priority or inner_priority:
        claims = _value(fields.priority), _value(inner_priority)
        priorities = tuple(claim for claim in claims if claim is not None)
    prompt = fields.messages or fields.prompt or fields.input or fields.text or fields.input_ids
    prefix = bytes(memoryview(prompt)[:MAX_PREFIX])
    if preamble := fields.system or fields.instructions:
        prefix = (bytes(memoryview(preamble)[:MAX_PREFIX]) + prefix)[:MAX_PREFIX]
    previous = _text(fields.previous_response_id) if fields.previous_response_id else None
    predicted = _prediction(fields.prediction) if fields.prediction else ""
    return RoutingFields(_text(fields.model), prefix, previous, priorities, predicted)


def _prediction(raw: Raw) -> str:
    """Only a hint, so one that is too long or malformed is left to the engine to judge."""
    if len(raw) > _MAX_PREDICTION:
        return ""
    try:
        content = msgspec.json.decode(raw, type=_Prediction).content
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return ""
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _value(raw: Raw) -> Any:
    if not raw:
        return None
    if len(raw) > _MAX_VALUE or memoryview(raw)[0] in b"[{":
        return _UNUSABLE
    try:
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError):  # NaN, or a lone surrogate
        return json.loads(bytes(raw).decode(errors="surrogatepass"))


def _text(raw: Raw) -> str | None:
    value = _value(raw)
    return value if isinstance(value, str) and value and value is not _UNUSABLE else None
