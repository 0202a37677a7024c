"""CUDA graphs on a CPU: a capture records operations, and a replay repeats them.

As on a GPU, a replay runs no Python of the model's, and reads the tensors that the capture read.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# Their results depend on values that the host would have to read.
HOST_READS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)


class Graph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in HOST_READS, "a capture cannot read the device"
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if not operation.is_view:
            # Aliases, because a tensor's shape may be changed in place later.
            outputs = [leaf.detach() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self._steps.append((operation, args, kwargs, outputs))
        return result

    def replay(self):
        with torch.inference_mode():
            for operation, args, kwargs, outputs in self._steps:
                results = tree_leaves(operation(*args, **kwargs))
                for output, result in zip(outputs, filter(torch.is_tensor, results), strict=False):
                    if output.data_ptr() != result.data_ptr():
                        output.copy_(result)


class _NoHostReads(TorchFunctionMode):
    """NumPy reaches a CPU tensor's values without an operation."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = function is torch.Tensor.numpy
        assert not (reads and Graph.capturing), "a capture cannot read the device"
        return function(*args, **(kwargs or {}))


def kernel(function):
    """Makes a function one step of a graph, like a kernel: inside it, values may be read."""

    def launch(*args, **kwargs):
        graph, Graph.capturing = Graph.capturing, None
        try:
            with _disable_current_modes():
                result = function(*args, **kwargs)
        finally:
            Graph.capturing = graph
        if graph is not None:
            outputs = [leaf.detach() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            graph._steps.append((function, args, kwargs, outputs))
        return result

    return launch


class GraphBackend:
    """In the place of SGLang's FullCudaGraphBackend."""

    def __init__(self, runner):
        self._graphs = {}

    def capture_session(self, stream):
        return contextlib.nullcontext()

    replay_session = contextlib.nullcontext

    def capture_one(self, key, forward, capture_inputs=None, post_warmup_hook=None):
        graph = Graph.capturing = Graph()
        with graph, _NoHostReads():
            self._graphs[key] = graph, forward()
        Graph.capturing = None

    def replay(self, key, batch):
        graph, output = self._graphs[key]
        graph.replay()
        return output
