"""The target's side: SPECTRE_TARGET=1 or `--speculative-algorithm SPECTRE` on stock SGLang.

It holds what is particular to SGLang; `target` and `verify` have the rest. In the HTTP process:
frontend, tagging and token_events. In each scheduler: scheduling, and one verifier: worker, or
stacked on top of SGLang's own drafter. The modules named for hooks, arguments or a layout list
the places where they attach.
"""

import os


def register() -> None:
    """SGLang's plugin entry point. It adds a name; nothing is patched until it is asked for."""
    from ..draft_protocol import VARIABLE
    from . import algorithm

    algorithm.register()
    if os.environ.get(VARIABLE) == "1":
        from ..sglang_tail import hooks

        hooks.install()
