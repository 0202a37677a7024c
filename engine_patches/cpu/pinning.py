"""SGLang pins memory for LoRA and recurrent state on any device, and only a GPU driver can."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

MODULES = ("sglang.srt.lora.layers", "sglang.srt.lora.backend.torch_backend")


class _Torch:
    """torch as those modules see it."""

    def __init__(self) -> None:
        self.tensor, self.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _unpinned(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def turn_off_for_lora() -> None:
    for name in MODULES:
        vars(import_module(name))["torch"] = _Torch()
    turn_off()


def turn_off() -> None:
    tensor: Any = torch.Tensor
    tensor.pin_memory = lambda self: self
