"""A validated, immutable configuration. loader.py reads one; docs/config.md describes it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Mode = Literal["auto", "hybrid", "ordinary", "parallel"]
EngineKind = Literal["auto", "sglang", "vllm", "llama.cpp", "openai"]
Method = Literal["auto", "none", "head_tail", "query", "llmlingua"]
LookUp = Literal["auto", "on", "off", "tenant"]
Lend = Literal["on", "drain", "off"]


class ConfigError(Exception):
    """The text names the place and the fix, and never holds a key."""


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


@dataclass(frozen=True)
class Compression:
    """How a model's prompts are shortened for its drafters."""

    method: Method = "auto"
    keep: float | None = None  # a share of every long prompt; None: as much as pays
    model: str | None = None  # for llmlingua: a hub name or a folder


@dataclass(frozen=True)
class Model:
    urls: tuple[Url, ...]
    drafters: tuple[str, ...] = ()
    mode: Mode = "auto"
    speculate: float = 1.0
    shadow: float = 0.0  # the share of answers that are replayed. Above 0 it gets no drafts
    aliases: tuple[str, ...] = ()
    key: str | None = field(default=None, repr=False)
    ca: str | None = field(default=None, repr=False)  # PEM text
    named: bool = True  # False where the name is ours, and no client knew the model by it
    engine: EngineKind = "auto"
    tokenizer: str | None = None  # a file, a folder, a hub name, or tiktoken:ENCODING
    window: int | None = None  # in tokens; None: as the engine says
    compression: Compression = Compression()
    lend: Lend = "on"
    max_slowdown: float = 0.1  # 1: no budget
    draft_steps: int = 10  # in a row, before its own users get a turn
    lookup: LookUp = "auto"
    draft_length: int | None = None  # None: chosen every round

    @property
    def is_target(self) -> bool:
        return bool(self.drafters) or self.lookup in ("on", "tenant")


@dataclass(frozen=True)
class Tls:
    cert_file: Path
    key_file: Path


@dataclass(frozen=True)
class Limits:
    body: int = 64 << 20
    headers: int = 64 << 10
    requests: int = 8192
    buffered: int = 512 << 20


@dataclass(frozen=True)
class Shutdown:
    delay: float = 3.0
    drain: float = 600.0


@dataclass(frozen=True)
class Config:
    models: dict[str, Model]
    listen: Address = Address("127.0.0.1", 8000)
    status_listen: Address | None = None
    tls: Tls | None = None
    default: str | None = None
    client_keys: tuple[str, ...] = field(default=(), repr=False)
    open_routes: tuple[str, ...] = ()
    limits: Limits = Limits()
    shutdown: Shutdown = Shutdown()

    @property
    def fallback(self) -> str | None:
        """The model that takes unknown names: `default`, or else the only target."""
        targets = [name for name, model in self.models.items() if model.is_target]
        candidates = targets or list(self.models)
        return self.default or (candidates[0] if len(candidates) == 1 else None)

    @property
    def tails(self) -> set[str]:
        """The drafters, and any other model that names one of their servers."""
        models = self.models
        drafters = {name for model in models.values() for name in model.drafters}
        urls = {url for name in drafters for url in models[name].urls}
        return {name for name, model in models.items() if urls.intersection(model.urls)}
