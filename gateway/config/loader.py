"""Reads a config file, and the key and certificate files that it names."""

import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spectre.gateway.config import values, yaml_tree
from spectre.gateway.config.schema import (
    Compression,
    Config,
    ConfigError,
    Limits,
    Model,
    Shutdown,
    Tls,
    keys,
)
from spectre.gateway.config.tls import client_context, server_context
from spectre.gateway.config.yaml_tree import Node

MAX_FILE_BYTES = 1 << 20

_HOMES = {
    **dict.fromkeys(("method", "keep"), "under a model's `compression`"),
    **dict.fromkeys(keys(Tls), "under `tls`"),
    **dict.fromkeys(keys(Limits), "under `limits`"),
    **dict.fromkeys(keys(Shutdown), "under `shutdown`"),
    **dict.fromkeys(keys(Model), "under a model"),
    **dict.fromkeys(keys(Config), "at the top, not indented"),
}


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {MAX_FILE_BYTES >> 20} MB")
    return data


def load(path: Path, read: Callable[[Path], bytes] = read_file) -> Config:
    """Raises ConfigError. Every file that the result depends on goes through `read`."""
    return _Reader(path.parent, read).config(yaml_tree.parse(str(path), read(path)))


def _parsed(fields: dict[str, Node], section: type) -> dict[str, Any]:
    """The section's own values. Its subsections and its files are left to the caller."""
    settings: dict[str, Any] = {}
    for name, key in keys(section).items():
        if name in fields and not isinstance(key.kind, type) and not name.endswith("_file"):
            node = fields[name]
            settings[name] = node.value(key.kind) if key.shape == "one" else node.values(key.kind)
    return settings


def _known_model(node: Node, models: dict[str, Node]) -> str:
    name = node.value(values.name)
    if name not in models:
        raise node.error(f"no model is called {name!r}; {values.nearest(name, models)}")
    return name


class _Reader:
    def __init__(self, folder: Path, read: Callable[[Path], bytes]) -> None:
        self._folder = folder
        self._read = read

    def config(self, root: Node) -> Config:
        fields = root.fields(keys(Config), _HOMES)
        models = fields["models"].fields() if "models" in fields else {}
        if not models:
            raise fields.get("models", root).error("needs `models`, with at least one model")
        names = dict.fromkeys(models, "a model")
        settings = _parsed(fields, Config)
        if node := fields.get("default"):
            settings["default"] = _known_model(node, models)
        if node := fields.get("tls"):
            settings["tls"] = self._tls(node)
        if node := fields.get("limits"):
            limits = settings["limits"] = Limits(**_parsed(node.fields(keys(Limits)), Limits))
            if limits.body > limits.buffered:
                raise node.error(
                    f"`body` ({limits.body} bytes) is over `buffered` ({limits.buffered} bytes)"
                )
        if node := fields.get("shutdown"):
            settings["shutdown"] = Shutdown(**_parsed(node.fields(keys(Shutdown)), Shutdown))
        settings["models"] = {name: self._model(name, models, names) for name in models}
        # An empty list is refused: a template that lost its keys must not open the gateway.
        if (node := fields.get("client_keys")) and not settings["client_keys"]:
            raise node.error("has no keys; leave it out to let the engines check clients")
        if node := fields.get("client_keys_file"):
            settings["client_keys"] = settings.get("client_keys", ()) + self._keys(node)
        config = Config(**settings)
        if config.status_listen == config.listen:
            raise fields["status_listen"].error("is the same as `listen`; leave it out")
        return config

    def _model(self, name: str, models: dict[str, Node], names: dict[str, str]) -> Model:
        node = models[name]
        if not name or not name.isprintable():
            raise node.error("a model's name must be printable text")
        fields = node.fields(keys(Model), _HOMES)
        settings = _parsed(fields, Model)
        if not settings.get("urls"):
            raise node.error("needs `urls`, as in `urls: http://127.0.0.1:30000`")
        for item in fields["drafters"].items() if "drafters" in fields else ():
            if _known_model(item, models) == name:
                raise item.error("a model cannot draft for itself")
        for alias in settings.get("aliases", ()):
            if alias in names:
                raise fields["aliases"].error(f"{alias!r} is already {names[alias]}")
            names[alias] = f"an alias of {name!r}"
        if file := fields.get("key_file"):
            if "key" in fields:
                raise file.error("give `key` or `key_file`, not both")
            settings["key"], *more = self._keys(file)
            if more:
                raise file.error("the file has more than one key")
        if file := fields.get("ca_file"):
            settings["ca"] = self._authority(file)
        if source := fields.get("tokenizer"):
            settings["tokenizer"] = self._path_or_name(source)
        if section := fields.get("compression"):
            settings["compression"] = self._compression(section)
        if settings.get("lookup") in ("on", "tenant") and settings.get("mode", "auto") != "auto":
            raise fields["lookup"].error("works only with `mode: auto`")
        if settings.get("shadow") and not settings.get("drafters"):
            raise fields["shadow"].error("needs `drafters`: the models to replay answers against")
        return Model(**settings)

    def _compression(self, node: Node) -> Compression:
        fields = node.fields(keys(Compression), _HOMES)
        settings = _parsed(fields, Compression)
        if model := fields.get("model"):
            if settings.get("method") != "llmlingua":
                raise model.error("only `method: llmlingua` uses a model")
            settings["model"] = self._path_or_name(model)
        if settings.get("method") == "none" and "keep" in fields:
            raise fields["keep"].error("`method: none` keeps all that fits; leave `keep` out")
        return Compression(**settings)

    def _path_or_name(self, node: Node) -> str:
        """What exists beside the config is a path; anything else is a name on the model hub."""
        text = node.value(values.name)
        path = self._folder / os.path.expanduser(text)
        if os.path.exists(path):
            return str(path.absolute())
        if text.startswith(("/", ".", "~")) or text.endswith((".json", ".tiktoken", ".model")):
            raise node.error(f"{path} does not exist")
        return text

    def _file(self, node: Node) -> tuple[Path, bytes]:
        path = self._folder / os.path.expanduser(node.value(values.name))
        try:
            return path, self._read(path)
        except ConfigError as error:
            raise node.error(str(error)) from None

    def _keys(self, node: Node) -> tuple[str, ...]:
        path, data = self._file(node)
        found = []
        for number, line in enumerate(yaml_tree.decode(data).splitlines(), 1):
            if (line := line.strip()) and not line.startswith("#"):
                try:
                    found.append(values.key(line))
                except ValueError as error:
                    raise node.error(f"{path}:{number}: {error}") from None
        if not found:
            raise node.error(f"{path} has no key")
        return tuple(found)

    def _authority(self, node: Node) -> str:
        path, data = self._file(node)
        text = yaml_tree.decode(data).encode("ascii", "ignore").decode()
        try:
            client_context(text or "empty")
        except (ssl.SSLError, ValueError):
            raise node.error(f"{path} holds no PEM certificate") from None
        return text

    def _tls(self, node: Node) -> Tls:
        fields = node.fields(keys(Tls))
        if len(fields) < len(keys(Tls)):
            raise node.error("needs both `cert_file` and `key_file`")
        tls = Tls(*(self._file(fields[key])[0] for key in keys(Tls)))
        try:
            server_context(tls)
        except OSError as error:
            raise node.error(f"not a PEM certificate and its unencrypted key: {error}") from None
        return tls
