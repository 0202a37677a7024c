"""What becomes of a target's own speculation under the plugin, and what has to change in it."""

from typing import Any

from spectre.engine_patches import sglang_support
from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.engines.sglang_settings import local_speculation

_MEASURE_FIRST = "compare with an unchanged replica (spectre bench --against)"
# By the flag that is refused. Any other is to be dropped.
_REMEDIES = {
    "--speculative-algorithm": f"drop it, which gives up its gain, so {_MEASURE_FIRST}",
    "--speculative-eagle-topk": (
        "set it to 1, and give --speculative-num-steps. With neither flag, SGLang's default tree"
        " for Llama becomes a chain of 3 by itself. A chain may accept fewer tokens than the tree,"
        f" which changes the baseline, so {_MEASURE_FIRST}"
    ),
    "--speculative-num-steps": "set it to 1 or more",
}


def obstacles(settings: dict[str, Any]) -> list[str]:
    """Each setting that the plugin refuses on top of the server's own drafter, with a remedy."""
    local = local_speculation(settings)
    refused = local.refused if local else ()
    return [f"{flag}: {_REMEDIES.get(flag.split()[0], 'drop it')}" for flag in refused]


def advice(local: LocalSpeculation | None) -> list[str]:
    if local is None or local.algorithm not in ("", *sglang_support.STACKABLE):
        return []
    length = local.acceptance_length
    now = f" (acceptance length {length:.2f} since it started)" if length else ""
    return [f"keep its own {local.name}{now}: the gateway's drafts go on top of it"]
