"""Gives a CPU engine a GPU's streams: a result is garbage until the reader is ordered after it.

Work still runs at once. What the model and the sampler return is marked with its place in the
forward stream, and so is all that is computed from it. Another stream that uses such a tensor
without waiting for that place gets garbage, and so does the host. As after a CUDA graph's replay,
nothing orders the scheduler's stream after the forward stream by itself.

A read of an uploaded tensor blocks the host too, and is counted. This file names nothing of the
plugin but its CPU kernels, so `attach` also works with a release's plugin.
"""

import itertools
import json
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

VARIABLE = "LATE_DEVICE"
LOG = "LATE_DEVICE_LOG"  # a file that gets a line of counts for each step
PACE = "LATE_DEVICE_PACE"  # seconds that a forward pass takes; else it ends when it is waited for

READS = {"tolist", "item", "numpy", "cpu", "nonzero", "unique", "masked_select", "equal"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
NO_ACCESS = {"__get__", "__len__", "size", "dim", "numel", "stride", "untyped_storage", "data_ptr"}
NO_ACCESS |= {"is_contiguous", "element_size", "record_stream", "__hash__"}


class Place(NamedTuple):
    """A point in the forward stream."""

    number: int = 0
    due: float = 0.0


class Mark(NamedTuple):
    place: Place
    on_host: bool = False  # the target of a copy that does not block: reading it waits for nothing


def mark_of(tensor):
    return getattr(tensor.untyped_storage(), "late", None)


def tensors(value):
    """Written out, since torch's `tree_leaves` would take most of an engine's time."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, tuple | list):
        return []
    return [tensor for each in value if type(each) is not int for tensor in tensors(each)]


def in_a_kernel():
    """The CPU platform's stand-ins read values where a GPU's kernels would."""
    frame = sys._getframe()
    while frame and "engine_patches/cpu/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


class LateDevice(TorchFunctionMode):
    def __init__(self, pace=0.0):
        super().__init__()
        self.pace = pace
        self.done = Place()  # as far as the host knows
        self.operations = self.reads = 0
        self._numbers = itertools.count(1)

    def place(self, stream=None):
        """How far the forward stream has come when this stream's next work runs."""
        return max(self.done, getattr(stream or torch.cpu.current_stream(), "place", Place()))

    def order(self, stream, place):
        (stream or torch.cpu.current_stream()).place = max(self.place(stream), place)

    def block(self, place):
        time.sleep(max(0.0, place.due - time.monotonic()))
        self.done = max(self.done, place)

    def query(self, place):
        if self.pace and place.due <= time.monotonic():
            self.block(place)
        return place <= self.done

    def launch(self, results, seconds=0.0):
        place = self.place()
        due = max(place.due, time.monotonic()) + seconds if seconds else place.due
        self.order(None, Place(next(self._numbers), due))
        for tensor in tensors(results):
            tensor.untyped_storage().late = Mark(self.place())

    def copy_to_host(self, tensor):
        with self.off():
            if (mark := mark_of(tensor)) is None:
                return tensor
            copy = tensor.clone() if mark.place <= self.place() else torch.ones_like(tensor)
            self.launch(())
            copy.untyped_storage().late = Mark(self.place(), on_host=True)
            return copy

    @contextmanager
    def off(self):
        with torch._C.DisableTorchFunction():
            yield

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in NO_ACCESS:
            return func(*args, **kwargs)
        self.operations += 1
        marks = [mark for tensor in tensors((args, kwargs)) if (mark := mark_of(tensor))]
        if not marks:
            if name == "to" and sys._getframe(1).f_code.co_name == "to_device":
                upload = args[0].clone()
                upload.untyped_storage().late = Mark(self.place())
                return upload
            return func(*args, **kwargs)
        to_host = name == "to" and any(isinstance(arg, str) for arg in args)
        if to_host and kwargs.get("non_blocking"):
            return self.copy_to_host(args[0])
        masked = name == "__getitem__" and any(
            index.dtype == torch.bool and mark_of(index) for index in tensors(args[1])
        )
        reads = (name in READS or to_host or masked) and not in_a_kernel()
        if reads:
            self.reads += 1
            if not all(mark.on_host for mark in marks):
                self.block(self.place())
        ready = self.done if reads else self.place()

        def as_seen(tensor):
            late = (mark := mark_of(tensor)) and mark.place > ready
            return torch.ones_like(tensor) if late else tensor

        seen, seen_kwargs = args, kwargs
        if any(mark.place > ready for mark in marks):
            seen, seen_kwargs = tree_map_only(torch.Tensor, as_seen, (args, kwargs))
        result = func(*seen, **seen_kwargs)
        if reads:
            return result.clone() if isinstance(result, torch.Tensor) else result
        inputs = {tensor.untyped_storage()._cdata for tensor in tensors(seen)}
        written = [each for each in tensors(result) if each.untyped_storage()._cdata not in inputs]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            written.append(args[0])
        for tensor in written:  # by another stream it is ready as soon as its inputs were
            tensor.untyped_storage().late = Mark(self.place())
        return result


def install(pace=0.0):
    """Gives torch's CPU streams and events the meaning of CUDA's."""
    device, stream, event = LateDevice(pace), torch.cpu.Stream, torch.cpu.Event
    event.place = Place()
    event.__init__ = lambda self, enable_timing=False: None
    event.elapsed_time = lambda self, end: 1000 * (end.place.due - self.place.due)
    event.record = lambda self, stream=None: setattr(self, "place", device.place(stream))
    event.wait = lambda self, stream=None: device.order(stream, self.place)
    event.synchronize = lambda self: device.block(self.place)
    event.query = lambda self: device.query(self.place)
    stream.wait_event = lambda self, event: device.order(self, event.place)
    stream.wait_stream = lambda self, other: device.order(self, device.place(other))
    return device


def attach(environment):
    """In a scheduler's process, before it starts."""
    import xgrammar
    from sglang.srt.managers import utils
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

    from spectre.engine_patches.verify import host, host_floors

    device = install(float(environment.get(PACE, 0)))
    utils._async_d2h = device.copy_to_host

    def as_kernel(function, results=lambda result: result, seconds=0.0):
        def kernel(*args, **kwargs):
            device.operations += 1
            with device.off():
                result = function(*args, **kwargs)
                device.launch(results(result), seconds)
            return result

        return kernel

    host.verify = as_kernel(host.verify)
    host_floors.find_floors = as_kernel(host_floors.find_floors)
    xgrammar.apply_token_bitmask_inplace = as_kernel(xgrammar.apply_token_bitmask_inplace)
    forward = as_kernel(
        ModelRunner.forward, lambda out: out.logits_output.next_token_logits, device.pace
    )
    run_batch, run_event_loop = Scheduler.run_batch, Scheduler.run_event_loop
    last_pass, counts = Place(), {}

    def counted_forward(runner, batch, *args, **kwargs):
        nonlocal last_pass
        counts.update(mode=batch.forward_mode.name, batch=batch.batch_size)
        counts.update(overlapped=device.done < last_pass, reads=device.reads)  # since that pass
        device.reads = 0
        result = forward(runner, batch, *args, **kwargs)
        last_pass = device.place()
        return result

    def counted_batch(*args, **kwargs):
        device.operations = 0
        result = run_batch(*args, **kwargs)
        if LOG in environment:
            with open(environment[LOG], "a") as log:
                print(json.dumps(counts | {"operations": device.operations}), file=log)
        return result

    def late_event_loop(scheduler):
        with device:
            run_event_loop(scheduler)

    ModelRunner.forward = counted_forward
    Scheduler.run_batch, Scheduler.run_event_loop = counted_batch, late_event_loop
