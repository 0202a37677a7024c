"""How large a server's model is. No engine states it in one way, so there are three measures."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spectre.gateway.engines.http import positive

CLEARLY_LARGER = 1.2
# As in Qwen3-0.6B, SmolLM2-135M and Mixtral-8x7B, but not the A3B of Qwen3-30B-A3B.
_IN_A_NAME = re.compile(
    r"(?<![a-z0-9.])(?<!\d_)(?:(\d{1,3})x)?(\d{1,4}(?:\.\d{1,2})?)([mb])(?![a-z0-9])"
)
_FEWEST_PARAMETERS = 2e7  # a smaller number in a name is a context length, as in -1M


@dataclass(frozen=True)
class ModelSize:
    """A measure that is not known is 0."""

    parameters: float = 0
    device_bytes: float = 0  # of its weights, on all its GPUs
    file_bytes: float = 0  # of its weights, where they are on this machine

    def excess_over(self, other: "ModelSize") -> str | None:
        """Both sizes in words, if this one is clearly larger by every measure known for both."""
        measures = [
            (self.parameters, other.parameters, "B parameters"),
            (self.device_bytes, other.device_bytes, " GB of weights"),
            (self.file_bytes, other.file_bytes, " GB of weights"),
        ]
        known = [(ours, theirs, unit) for ours, theirs, unit in measures if ours and theirs]
        if not known or any(ours < CLEARLY_LARGER * theirs for ours, theirs, _ in known):
            return None
        ours, theirs, unit = known[0]
        return f"{ours / 1e9:.3g}{unit} against {theirs / 1e9:.3g}{unit}"


def size_of(settings: dict[str, Any], listing: dict[str, Any]) -> ModelSize:
    """From SGLang's /server_info, which may be empty, and any engine's /v1/models."""
    card: dict[str, Any] = {}
    match listing.get("data"):
        case [dict(only)]:
            card = only
    path = str(settings.get("model_path") or card.get("root") or card.get("id") or "")[:4096]
    parameters = _parameters_in(path)
    match card.get("meta"):
        case {"n_params": int(stated)} if 0 < stated < 1e14:  # llama.cpp
            parameters = stated
    return ModelSize(parameters, _device_bytes(settings), _file_bytes(Path(path)))


def _parameters_in(path: str) -> float:
    for name in reversed(path.lower().split("/")):
        counts = [
            int(experts or 1) * float(number) * (1e9 if unit == "b" else 1e6)
            for experts, number, unit in _IN_A_NAME.findall(name)
        ]
        if max(counts, default=0) >= _FEWEST_PARAMETERS:
            return float(max(counts))
    return 0


def _device_bytes(settings: dict[str, Any]) -> float:
    """On a CPU, SGLang's figure is the change in the whole machine's free memory: no use."""
    ranks = (positive(settings.get("tp_size")) or 1) * (positive(settings.get("pp_size")) or 1)
    match settings.get("internal_states"):
        case [{"memory_usage": {"weight": float(gib)}}, *_] if settings.get("device") != "cpu":
            return max(0, gib) * ranks * 2**30
    return 0


def _file_bytes(path: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        if path.is_absolute():
            files = [path] if path.suffix == ".gguf" else path.glob("*.safetensors")
            return sum(file.stat().st_size for file in files)
    return 0
