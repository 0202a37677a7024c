"""For the modules that SGLang imports and that a Llama on the Triton back end never calls."""

from collections.abc import Callable
from typing import Any, NoReturn


def names_of(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`: any name can be imported from it, and raises when it is called."""

    def find(name: str) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"{module}.{name} is not in the bundle")

        if name.startswith("__"):
            raise AttributeError(name)
        return refuse

    return find
