"""What the plugins refuse on an SGLang server. It imports no SGLang, for `spectre check`."""

from collections.abc import Mapping
from typing import Any


def unsupported(settings: Mapping[str, Any]) -> list[str]:
    """The settings of a server, as in /server_info, that the plugin refuses to start with."""

    def over_one(name: str) -> bool:
        return (settings.get(name) or 1) > 1

    faults = {
        "--pp-size above 1": over_one("pp_size"),
        "--tokenizer-worker-num above 1": over_one("tokenizer_worker_num"),
        "--attn-dp-size above 1": over_one("attn_dp_size"),
        "--disaggregation-mode": settings.get("disaggregation_mode") not in (None, "null"),
    }
    for name in (
        "dllm_algorithm",
        "enable_deterministic_inference",
        "enable_dp_attention",
        "enable_pdmux",
        "enable_watermark",
        "is_embedding",
        "skip_tokenizer_init",
        "speculative_adaptive",
    ):
        faults["--" + name.replace("_", "-")] = bool(settings.get(name))
    return [flag for flag, present in faults.items() if present]
