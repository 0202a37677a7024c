"""Wraps an engine's functions by dotted name, and checks that it has what a plugin uses."""

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from . import usage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Patcher:
    engine: str  # as it is written in messages
    root: str  # the package that names start from, as in `module:Class.method`
    tested_version: str

    def around(self, name: str, hook: Callable[..., Any]) -> None:
        """The hook is called in place of the function, with that and its arguments."""
        module, _, path = name.partition(":")
        owner_path, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{self.root}.{module}:{owner_path}")
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        static = isinstance(inspect.getattr_static(owner, attribute, None), staticmethod)
        setattr(owner, attribute, staticmethod(wrapper) if static else wrapper)

    def after(self, name: str, hook: Callable[..., object]) -> None:
        """The hook is called with the function's result and its arguments."""

        def both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            hook(result, *args, **kwargs)
            return result

        self.around(name, both)

    @property
    def distribution(self) -> str:
        return self.root.partition(".")[0]

    def require(self, package: str, classes: Mapping[str, str], switch: str) -> None:
        """Raises if the engine lacks a name that this package of a target's plugin uses."""
        if missing := usage.missing(package, classes, self.root):
            raise RuntimeError(
                f"SPECTRE cannot run on {self.engine} {version(self.distribution)}, which lacks"
                f" {', '.join(missing)}. Install {self.distribution}=={self.tested_version}, or"
                f" start without {switch}."
            )

    def warn_if_untested(self) -> None:
        if (installed := version(self.distribution)).partition("+")[0] != self.tested_version:
            logger.warning(
                "SPECTRE is tested with %s %s, and this is %s. Every hook is there, but run the"
                " exactness suite before you rely on it.",
                self.engine,
                self.tested_version,
                installed,
            )
