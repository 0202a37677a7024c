"""Puts a loaded model's linear layers, and its output head, on packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)

from . import kernels
from .packing import PackedWeight


class PackedLinear(UnquantizedLinearMethod):  # type: ignore[misc]
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = layer.packed.multiply(x)
        return (out if bias is None else out + bias).to(x.dtype)


class PackedHead(UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """SGLang computes logits through the head's method when it is not one of its own."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = layer.packed.multiply(x)
        return out if bias is None else out + bias

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = layer.packed.lookup(ids)
        return rows


def pack(model: torch.nn.Module, *, head: bool) -> None:
    has_logits = any(isinstance(module, LogitsProcessor) for module in model.modules())
    head_weight = getattr(getattr(model, "lm_head", None), "weight", None)
    packed: dict[int, PackedWeight] = {}
    layer: Any
    for layer in model.modules():
        method = type(getattr(layer, "quant_method", None))
        if isinstance(layer, LinearBase) and method is UnquantizedLinearMethod:
            replacement = PackedLinear()
        elif method is UnquantizedEmbeddingMethod and layer.weight is head_weight:
            if not (head and has_logits):
                continue
            replacement = PackedHead()
        else:
            continue
        if id(layer.weight) not in packed:
            library = kernels.load(layer.weight.dtype)
            if library is None or not PackedWeight.fits(layer.weight, library):
                continue
            packed[id(layer.weight)] = PackedWeight(layer.weight, library)
        layer.packed, layer.quant_method = packed[id(layer.weight)], replacement
    _unpack_while_loading(model, list(packed.values()))


def _unpack_while_loading(model: Any, weights: list[PackedWeight]) -> None:
    """A weight update on a running server writes matrices in plain order."""
    load: Callable[..., Any] = model.load_weights

    def load_weights(*args: Any, **kwargs: Any) -> Any:
        for weight in weights:
            weight.unpack()
        try:
            return load(*args, **kwargs)
        finally:
            for weight in weights:
                weight.repack()

    model.load_weights = load_weights
