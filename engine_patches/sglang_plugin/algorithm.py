"""SPECTRE as an SGLang speculative algorithm, and on top of SGLang's own."""

from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from ..sglang_patching import after, around
from . import arguments

LORA_CHECK = "arg_groups.lora_hook:check_lora_speculative_compatibility"
CHOOSE_WORKER = "speculative.spec_info:SpeculativeAlgorithm.create_worker"


class Spectre(CustomSpecAlgo):  # type: ignore[misc]
    """To the scheduler this is NGRAM: drafts are bare tokens, with no KV of their own."""

    def is_ngram(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        return False

    def supports_grammar_overlap(self) -> bool:
        return True

    def build_disagg_draft_input(self, batch: Any, last_tokens: Any, future_map: Any) -> Any:
        from .disaggregation import first_input

        return first_input(batch, last_tokens, future_map)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(SpeculativeAlgorithm.NGRAM, name)

    def handle_server_args(self, args: Any) -> None:
        from . import hooks

        arguments.settle(args)
        hooks.install_frontend()
        around(LORA_CHECK, lambda *_: None)  # it passes NGRAM, but only under that name


def _worker_class(server_args: Any) -> type:
    from . import forward_hooks, hooks
    from .worker import SpectreWorker

    forward_hooks.install()
    hooks.install_scheduler()
    return SpectreWorker


def _stack(*_: Any) -> None:
    from . import hooks, stacked_hooks

    stacked_hooks.install_scheduler()
    hooks.install_scheduler()


def register() -> None:
    SpeculativeAlgorithm.register(arguments.NAME, supports_overlap=True, spec_class=Spectre)(
        _worker_class
    )
    arguments.register()
    if arguments.asked_by_variable():
        after(CHOOSE_WORKER, _stack)  # SPECTRE itself is no member of that class
    # Here, because the data-parallel controller relays these messages and runs no other code of
    # ours. It only widens the set of types that SGLang's MessagePack decoder accepts.
    from sglang.srt.managers.io_struct import hook_custom_types

    from . import ipc

    hook_custom_types(*ipc.TYPES)
