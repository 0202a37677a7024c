"""A `--worker-extension-cls` for vLLM. It runs in vLLM's environment, which need not be ours."""

from typing import Any

import vllm
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks.gpu.weights import initialize


class Extension:
    @staticmethod
    def init_worker_extension(worker: Any) -> None:
        """Has `--load-format dummy` make the weights of weights.py."""
        DummyModelLoader.load_weights = lambda _, model, __: initialize(model)

    def resolved_settings(self: Any) -> dict[str, Any]:
        config = self.vllm_config
        cache, graphs = config.cache_config, config.compilation_config.cudagraph_mode
        layers = config.compilation_config.static_forward_context.values()
        backends = {layer.get_attn_backend().get_name() for layer in layers}
        return {
            "vLLM": vllm.__version__,
            "Model runner": "V2" if config.use_v2_model_runner else "V1",
            "Attention back end": ", ".join(sorted(backends)),
            "Async scheduling": "on" if config.scheduler_config.async_scheduling else "off",
            "CUDA graphs": graphs.name if graphs.has_full_cudagraphs() else "no full ones",
            "KV tokens": cache.num_gpu_blocks * cache.block_size,
        }
