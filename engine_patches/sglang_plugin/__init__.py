"""The target's side: `--speculative-algorithm SPECTRE` on a stock SGLang server.

In the HTTP process: tagging, endpoint, links, one_shot. In each scheduler: worker, with layout,
grammar, sampling and widths, and finishing; on rank 0 also scheduling and desk. hooks lists every
place where they attach to SGLang.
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
