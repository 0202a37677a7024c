"""One value of the config, as people write it. Each function raises ValueError with the fix."""

import difflib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args
from urllib.parse import urlsplit

Mode = Literal["auto", "hybrid", "ordinary", "parallel"]
EngineKind = Literal["auto", "sglang", "vllm", "llama.cpp", "openai"]
Method = Literal["auto", "none", "head_tail", "query", "llmlingua"]
LookUp = Literal["auto", "on", "off", "tenant"]
Lend = Literal["on", "drain", "off"]
Word = TypeVar("Word", bound=str)

_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_SECONDS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_SWITCH = {"true": 1.0, "on": 1.0, "yes": 1.0, "false": 0.0, "off": 0.0, "no": 0.0}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Url:
    scheme: str
    address: Address
    prefix: str = ""  # a path with no slash at its end

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.prefix}"

    @property
    def host_header(self) -> str:
        return str(self.address).removesuffix(":80" if self.scheme == "http" else ":443")


def nearest(word: str, known: Iterable[str]) -> str:
    choices = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {choices[close[0]]!r}?"
    return "expected one of: " + ", ".join(choices.values())


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        pass
    if re.fullmatch(r"[0-9.]*", text) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", text):
        raise ValueError(f"{text!r} is not a host name or an IP address")
    return text.encode("idna").decode().lower()


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise ValueError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def address(text: str) -> Address:
    host, colon, number = re.sub(r"^https?://", "", text).rstrip("/").rpartition(":")
    if not colon:
        if not number.isdigit():
            raise ValueError(f"{text!r} has no port; write HOST:PORT, as in 127.0.0.1:8000")
        return Address("127.0.0.1", port(number))
    if not host:
        raise ValueError(f"write 127.0.0.1:{number} for this machine, or 0.0.0.0:{number} for all")
    return Address(_host(host.strip("[]")), port(number))


def url(text: str) -> Url:
    if "@" in text:
        raise ValueError("a URL cannot hold credentials; use the model's `key`")
    if re.search(r"[\s,?#]", text):
        raise ValueError("write each URL as its own list item, with no space, query or fragment")
    if text.isdigit():
        text = f"127.0.0.1:{text}"
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"{text!r} is not an http or https URL")
    if not re.fullmatch(r"(/[\w.~%+=:-]*)*", parts.path, re.ASCII) or parts.netloc.endswith(":"):
        raise ValueError(f"{text!r} is not a URL such as http://127.0.0.1:30000")
    written = re.search(r":([^:\]]*)$", parts.netloc)
    number = port(written[1]) if written else {"http": 80, "https": 443}[parts.scheme]
    prefix = re.sub(r"/v1(/chat/completions|/completions)?$", "", parts.path.rstrip("/"))
    return Url(parts.scheme, Address(_host(parts.hostname or ""), number), prefix)


def name(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{text!a} is empty or has a character that cannot be printed")
    return text


def key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key is one word of printable ASCII, with no 'Bearer' before it")
    return text


def route(text: str) -> str:
    if not re.fullmatch(r"/?[\w.-]+(/[\w.-]+)*/?", text, re.ASCII):
        raise ValueError(f"{text!r} is not a path such as /flush_cache")
    if "verify_tokens" in text.lower():
        raise ValueError("/verify_tokens is never open to clients")
    return "/" + text.strip("/")


def _one_of(text: str, what: str, words: tuple[Word, ...]) -> Word:
    for word in words:
        if text.lower() == word:
            return word
    raise ValueError(f"unknown {what} {text!r}; {nearest(text, words)}")


def mode(text: str) -> Mode:
    if text.lower() in _SWITCH:
        raise ValueError(f"unknown mode {text!r}; `speculate: 0` stops drafts")
    modes: tuple[Mode, ...] = get_args(Mode)
    return _one_of(text, "mode", modes)


def engine(text: str) -> EngineKind:
    kinds: tuple[EngineKind, ...] = get_args(EngineKind)
    return _one_of(text, "engine", kinds)


def method(text: str) -> Method:
    methods: tuple[Method, ...] = get_args(Method)
    return _one_of(text, "method", methods)


def _on_or_off(text: str) -> str:
    return ("off", "on")[int(_SWITCH[text.lower()])] if text.lower() in _SWITCH else text


def lend(text: str) -> Lend:
    states: tuple[Lend, ...] = get_args(Lend)
    return _one_of(_on_or_off(text), "state", states)


def lookup(text: str) -> LookUp:
    scopes: tuple[LookUp, ...] = get_args(LookUp)
    return _one_of(_on_or_off(text), "setting", scopes)


def _fraction(text: str) -> float:
    if found := re.fullmatch(rf"{_NUMBER}\s*(%?)", text):
        value = float(found[1]) / (100 if found[2] else 1)
        if value <= 1:
            return value
    raise ValueError(f"{text!r} is not a share from 0 to 1, such as 0.1 or 10%")


def kept_share(text: str) -> float:
    if not (value := _fraction(text)):
        raise ValueError("a drafter needs some of the prompt; give a share such as 25%")
    return value


def slowdown(text: str) -> float:
    """Not a switch, and not a bare 1: `off` and "one percent" must not lift the budget."""
    if (value := _fraction(text)) == 1 and "%" not in text:
        raise ValueError("write 1% for one percent, or 100% for no budget")
    return value


def window(text: str) -> int:
    if (value := count(text)) < 32:
        raise ValueError(f"a window of {value} tokens is too short to draft in; the least is 32")
    return value


def share(text: str) -> float:
    return _SWITCH[text.lower()] if text.lower() in _SWITCH else _fraction(text)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}(_[0-9]{3})*", text) or not int(text):
        raise ValueError(f"{text!r} is not a whole number above 0, such as 10000")
    return int(text)


def size(text: str) -> int:
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmg])i?)?b?", text.lower().replace("_", ""))
    if not found or (value := int(float(found[1]) * _BYTES[found[2] or ""])) < 1024:
        raise ValueError(f"{text!r} is not a size of 1KB or more, such as 64MB")
    return value


def seconds(text: str) -> float:
    if not (found := re.fullmatch(rf"{_NUMBER}\s*(ms|s|min|m|h|)", text.lower())):
        raise ValueError(f"{text!r} is not a time such as 30s or 10m")
    return float(found[1]) * _SECONDS[found[2]]
