"""Copies between host and device that do not wait for the step in flight."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Device = torch.device | str


def to_device(values: NDArray[Any], device: Device) -> Tensor:
    """On a CPU the tensor shares the array's memory."""
    tensor = torch.from_numpy(values)
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def record_event(device: Device) -> Any:
    """An event that follows all work queued so far on the current stream."""
    event = torch.get_device_module(device).Event()
    event.record()
    return event


class HostCopy:
    """A tensor on its way to pinned host memory. It must not be written to meanwhile."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._event = record_event(tensor.device)

    def arrived(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> NDArray[Any]:
        self._event.synchronize()
        return self._copy.numpy()
