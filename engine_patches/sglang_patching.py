"""What both SGLang plugins need to attach: the tested version, and wrappers by dotted name."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

TESTED_VERSION = "0.5.23"
START_FRONTEND = "managers.tokenizer_manager:TokenizerManager.init_request_dispatcher"
START_SCHEDULER = "managers.scheduler:Scheduler.init_request_dispatcher"


def around(name: str, hook: Callable[..., Any]) -> None:
    module, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"sglang.srt.{module}:{owner_path}")
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, attribute, wrapper)


def after(name: str, hook: Callable[..., object]) -> None:
    def both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    around(name, both)
