"""The target's side on stock vLLM: SPECTRE_TARGET=1 vllm serve MODEL.

It holds what is particular to vLLM; `target` and `verify` have the rest. At start: arguments and
support. In each API server: frontend, tagging and token_events. In each engine core: core, channel
and scheduling. In each worker: the package `worker`. The two modules named hooks list the places
where they attach.
"""

from ..protocol import target_is_asked_for


def register() -> None:
    """vLLM's plugin entry point, in every process. Nothing is patched until it is asked for."""
    if target_is_asked_for():
        from . import hooks

        hooks.install()
