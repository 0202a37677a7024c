"""Stands in for SGLang's compiled kernels. A Llama calls only the two norms."""

from absent_from_bundle import names_of

from .norms import fused_add_rmsnorm, rmsnorm

__all__ = ["fused_add_rmsnorm", "rmsnorm"]
__getattr__ = names_of(__name__)
