"""A platform that lets the stock SGLang wheel run on a CPU."""

import os


def activate() -> str | None:
    """SGLang's platform entry point. It stays out of the way unless SPECTRE_CPU=1."""
    if os.environ.get("SPECTRE_CPU") != "1":
        return None
    return "spectre.engine_patches.cpu.platform.CpuPlatform"
