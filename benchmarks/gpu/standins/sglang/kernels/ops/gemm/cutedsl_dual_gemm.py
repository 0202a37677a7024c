"""Replaces SGLang's module, which every Llama imports. Its kernel needs CUTLASS and a Blackwell."""

from enum import Enum

MAX_DUAL_GEMM_DECODE_TOKENS = 0


class DualGemmQuantMode(Enum):
    UNQUANT = 0


def can_use_dual_gemm(*_: object) -> bool:
    return False
