"""The config's keys, and the validated, immutable configuration that they make.

loader.py reads one by these declarations, json_schema.py writes the JSON Schema from them, and
docs/config.md describes them.
"""

# ruff: noqa: RUF009 (`_key` returns a dataclass field)

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from spectre.gateway.config import values
from spectre.gateway.config.values import Address as Address
from spectre.gateway.config.values import EngineKind as EngineKind
from spectre.gateway.config.values import Lend as Lend
from spectre.gateway.config.values import LookUp as LookUp
from spectre.gateway.config.values import Method as Method
from spectre.gateway.config.values import Mode as Mode
from spectre.gateway.config.values import Url as Url


class ConfigError(Exception):
    """The text names the place and the fix, and never holds a key."""


@dataclass(frozen=True)
class Key:
    kind: Callable[[str], Any] | type  # a parser from values.py, or the dataclass of a section
    description: str
    default: str | int | None = None  # as a user would write it
    shape: Literal["one", "list", "nonempty list", "mapping"] = "one"
    required: bool = False


def _key(*args: Any, secret: bool = False, **options: Any) -> Any:
    """A field that is set by the key of the same name. The arguments are those of `Key`."""
    key = Key(*args, **options)
    default: Any = None
    if key.required:
        default = MISSING
    elif key.shape != "one":
        default = ()
    elif key.default is not None:
        default = key.kind(str(key.default))
    elif isinstance(key.kind, type) and not any(each.required for each in keys(key.kind).values()):
        default = key.kind()
    return field(default=default, repr=not secret, metadata={"key": key})


def keys(section: type) -> dict[str, Key]:
    """A section's keys: those of its fields, and those that name a file to read a field from."""
    own = {each.name: each.metadata["key"] for each in fields(section) if each.metadata}
    return own | getattr(section, "FILE_KEYS", {})


@dataclass(frozen=True)
class Compression:
    """How a model's prompts are shortened for its drafters."""

    method: Method = _key(values.method, "How to choose what is kept.", "auto")
    keep: float | None = _key(
        values.kept_share, "The share of each long prompt to keep. Without it, as much as pays."
    )
    model: str | None = _key(values.name, "LLMLingua's model: a hub name or a folder.")


@dataclass(frozen=True)
class Model:
    urls: tuple[Url, ...] = _key(
        values.url,
        "One for each engine. A name with several addresses is several replicas.",
        shape="nonempty list",
        required=True,
    )
    drafters: tuple[str, ...] = _key(values.name, "Models that draft for this one.", shape="list")
    mode: Mode = _key(values.mode, "A forced mode drafts whether or not that pays.", "auto")
    speculate: float = _key(values.share, "The share of requests that get drafts.", 1)
    shadow: float = _key(
        values.share,
        "The share of answers that are replayed against `drafters`, to predict the gain. Above 0"
        " the model gets no drafts, and needs no plugin.",
        0,
    )
    aliases: tuple[str, ...] = _key(
        values.name, "Other names that lead here, such as those of LoRA adapters.", shape="list"
    )
    key: str | None = _key(values.key, "The engines' API key.", secret=True)
    ca: str | None = field(default=None, repr=False)  # PEM text
    named: bool = True  # False where the name is ours, and no client knew the model by it
    engine: EngineKind = _key(values.engine, "Of a drafter. `openai` drafts by text.", "auto")
    tokenizer: str | None = _key(
        values.name,
        "A file, a folder, a hub name or tiktoken:ENCODING, in place of the engine's routes.",
    )
    window: int | None = _key(
        values.window, "A drafter's context length in tokens, in place of what the engine says."
    )
    compression: Compression = _key(
        Compression, "How this model's prompts are shortened for its drafters."
    )
    lend: Lend = _key(
        values.lend,
        "Whether it drafts for others. `drain` finishes the requests that it has.",
        "on",
    )
    max_slowdown: float = _key(
        values.slowdown,
        "The most that drafting may slow this model's own users. 100% is no budget.",
        "10%",
    )
    draft_steps: int = _key(
        values.count, "Draft steps in a row before its own users get a turn.", 10
    )
    lookup: LookUp = _key(
        values.lookup,
        "Drafts from the request's own text. `on` also works with no drafter, and `tenant` adds the"
        " client's earlier answers.",
        "auto",
    )
    draft_length: int | None = _key(
        values.count, "Tokens in every draft, in place of a choice for each round."
    )

    FILE_KEYS: ClassVar = {
        "key_file": Key(values.name, "A file that holds `key`."),
        "ca_file": Key(
            values.name, "PEM certificates to trust for https URLs, in place of the system's."
        ),
    }

    @property
    def is_target(self) -> bool:
        return bool(self.drafters) or self.lookup in ("on", "tenant")


@dataclass(frozen=True)
class Tls:
    cert_file: Path = _key(values.name, "The certificate chain, as PEM.", required=True)
    key_file: Path = _key(values.name, "Its unencrypted key, as PEM.", required=True)


@dataclass(frozen=True)
class Limits:
    body: int = _key(values.size, "Of one request; over it, 413.", "64MB")
    headers: int = _key(values.size, "Of one request; over it, 431.", "64KB")
    requests: int = _key(values.count, "Open at once; over it, 429.", 8192)
    buffered: int = _key(
        values.size, "Held for all requests and slow readers; over it, 429.", "512MB"
    )


@dataclass(frozen=True)
class Shutdown:
    delay: float = _key(
        values.seconds, "How long it still accepts connections, with readiness off.", "3s"
    )
    drain: float = _key(values.seconds, "How long it then waits for open requests.", "10m")


@dataclass(frozen=True)
class Config:
    models: dict[str, Model] = _key(
        Model,
        'By the name that clients send as "model". The first takes requests that name none.',
        shape="mapping",
        required=True,
    )
    listen: Address = _key(
        values.address, "Where clients connect. A change needs a restart.", "127.0.0.1:8000"
    )
    status_listen: Address | None = _key(
        values.address,
        "Moves /spectre/status and /spectre/metrics here, with no key and no TLS. A change needs a"
        " restart.",
    )
    tls: Tls | None = _key(Tls, "Serves HTTPS on `listen`.")
    default: str | None = _key(values.name, "The model that takes unknown names.")
    client_keys: tuple[str, ...] = _key(
        values.key,
        "Keys that clients must send. Without any, the engines check the clients' own keys.",
        shape="nonempty list",
        secret=True,
    )
    open_routes: tuple[str, ...] = _key(
        values.route, "Admin routes of the engines that clients may reach.", shape="list"
    )
    limits: Limits = _key(Limits, "For each worker.")
    shutdown: Shutdown = _key(Shutdown, "After SIGTERM.")

    FILE_KEYS: ClassVar = {
        "client_keys_file": Key(values.name, "A file of client keys, one on each line.")
    }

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
