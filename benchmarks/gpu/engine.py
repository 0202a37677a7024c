"""The `sglang` command, in which `--load-format dummy` makes the weights of weights.py."""

from sglang.cli.main import main
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

if __name__ == "__main__":
    main()
else:  # SGLang spawns its scheduler, which imports this module again
    from benchmarks.gpu.weights import initialize

    TARGET = "sglang.srt.model_loader.loader.initialize_dummy_weights"
    HookRegistry.register(TARGET, initialize, HookType.REPLACE)
