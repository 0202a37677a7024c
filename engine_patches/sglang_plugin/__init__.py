"""The target's side: `--speculative-algorithm SPECTRE` on a stock SGLang server.

It holds what is particular to SGLang; `target` and `verify` have the rest. In the HTTP process:
frontend, tagging and token_events. In each scheduler: scheduling, worker and what those call.
hooks, arguments and forward_hooks list every place where they attach.
"""

import os


def register() -> None:
    """SGLang's plugin entry point. It adds a name; nothing is patched until a flag asks for it."""
    from ..draft_protocol import VARIABLE
    from . import algorithm

    algorithm.register()
    if os.environ.get(VARIABLE) == "1":
        from ..sglang_tail import hooks

        hooks.install()
