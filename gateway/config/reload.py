"""Notices that the config changed.

Files are polled and compared by content: renames, swapped symlinks and bind mounts all look the
same that way, and none of them needs an event from the kernel.
"""

from pathlib import Path

from spectre.gateway.config.loader import load, read_file
from spectre.gateway.config.schema import Config, ConfigError
from spectre.gateway.failures.shortage import shortage

POLL_SECONDS = 0.5

Contents = dict[Path, bytes | None]  # None: unreadable


class ConfigSource:
    """The last good config of one file, and what was wrong with any later version.

    Our own shortage of descriptors or memory is no fault of a file: it is raised, and changes
    nothing here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None
        self._loaded: Contents = {}
        self._seen: Contents = {}
        self.config = self._load()

    def changed(self) -> bool:
        """True once a change has stood still for a poll, so a file in mid-write is not loaded."""
        before, self._seen = self._seen, {path: _content(path) for path in self._loaded}
        return self._seen == before != self._loaded

    def reload(self) -> bool:
        loaded = self._loaded
        try:
            config = self._load()
            _refuse_new_listeners(self.config, config)
        except Exception as error:
            if shortage(error):
                self._loaded = self._seen = loaded
                raise
            if not isinstance(error, ConfigError):
                raise
            self.error = str(error)
            return False
        self.config, self.error = config, None
        return True

    def _load(self) -> Config:
        contents: Contents = {}
        self._loaded = self._seen = contents

        def read(path: Path) -> bytes:
            contents[path] = None
            data = contents[path] = read_file(path)
            return data

        return load(self.path, read)


def _content(path: Path) -> bytes | None:
    try:
        return read_file(path)
    except ConfigError as error:
        if shortage(error):
            raise
        return None


def _refuse_new_listeners(old: Config, new: Config) -> None:
    for key, before, after in (
        ("listen", old.listen, new.listen),
        ("status_listen", old.status_listen, new.status_listen),
        ("tls", "on" if old.tls else "off", "on" if new.tls else "off"),
    ):
        if before != after:
            raise ConfigError(f"changing `{key}` from {before} to {after} needs a restart")
