"""SGLang's start-up on a faked GPU, whose tensors have sizes and no contents.

The arguments, pools, attention back ends and graph runners are SGLang's own. There are no weights,
and no kernel runs. It fakes CUDA before SGLang is imported, so it needs a process of its own:
each line of its input is a case, in JSON, and it answers with a line.
"""

import gc
import json
import os
import sys
import tempfile
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

GIB = 1 << 30
# Compute capability, memory in MiB, multiprocessors.
GPUS = {"A100": ((8, 0), 81920, 108), "H100": ((9, 0), 81559, 132), "B200": ((10, 0), 183359, 148)}
# These load compiled code for a GPU when they are imported.
COMPILED = ("sgl_kernel", "deep_gemm", "deep_ep", "flash_mla")


class Gpu(TorchFunctionMode):
    """Makes meta tensors in the place of CUDA tensors, and counts the bytes of those alive."""

    def __init__(self):
        super().__init__()
        self.name, self.weights, self._storages = "H100", 0, weakref.WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.to and args[1:] == ("cpu",) and args[0].is_meta:
            return torch.zeros_like(args[0], device="cpu")
        if function is torch.Tensor.to:
            args = [args[0], *map(_meta, args[1:])]
        if "device" in kwargs:
            kwargs["device"] = _meta(kwargs["device"])
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            self._storages.add(result.untyped_storage())
        return result

    def free(self):
        used = self.weights + sum(storage.nbytes() for storage in self._storages)
        return self.properties().total_memory - used

    def properties(self, *_):
        (major, minor), mib, cores = GPUS[self.name]
        return SimpleNamespace(
            name=f"NVIDIA {self.name}",
            major=major,
            minor=minor,
            total_memory=mib << 20,
            multi_processor_count=cores,
            is_integrated=False,
        )

    def install(self):
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 8,
            "current_device": lambda: 0,
            "get_device_properties": self.properties,
            "get_device_capability": lambda *_, **__: GPUS[self.name][0],
            "get_device_name": lambda *_: self.properties().name,
            "mem_get_info": lambda *_: (self.free(), self.properties().total_memory),
            "is_current_stream_capturing": lambda: False,
        }
        for name in ("set_device", "synchronize", "empty_cache", "Stream", "current_stream"):
            answers[name] = mock.MagicMock()
        vars(torch.cuda).update(answers)
        sys.meta_path.insert(0, _Stubs())


def _meta(device):
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "meta" if named else device


class _Stubs:
    def find_spec(self, name, *_):
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in COMPILED else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


def resolve(gpu, folder, flags):
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import common

    for function in vars(common).values():  # the answers of the GPU that SGLang was imported on
        if hasattr(type(function), "cache_clear"):
            function.cache_clear()
    common.get_nvgpu_memory_capacity = lambda: GPUS[gpu.name][1]
    args = prepare_server_args(["--model-path", folder, *map(str, flags)])
    args.resolve_once()
    return args


def start(gpu, args, weights_gb):
    """As a scheduler does, from the weights to the graphs. Returns the runner, and our part."""
    import triton
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_executor.model_runner_components import (
        attention_backend_setup,
        cuda_graph_setup,
    )
    from sglang.srt.model_executor.runner import base_runner, decode_cuda_graph_runner
    from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish

    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    ranks = get_parallel().tp_size

    def group(size):
        return SimpleNamespace(world_size=size, rank_in_group=0, cpu_group=None, is_last_rank=True)

    groups = {"world_group": group(ranks), "tp_group": group(ranks), "pp_group": group(1)}
    get_parallel().override_permanently(**groups)
    torch.distributed.all_reduce = lambda *_, **__: None
    triton.JITFunction.run = lambda *_, **__: None
    attention_backend_setup.init_cublas = lambda: None
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    base_runner.BaseRunner.warmup = lambda _: None
    decode_cuda_graph_runner.DecodeCudaGraphRunner.capture = _plan_graphs
    no_graphs = cuda_graph_setup.GraphCapture(
        runner=None, memory_phase="prefill", memory_usage_gb=0, capture_time=0
    )
    cuda_graph_setup.capture_prefill_graph = lambda **_: no_graphs

    class Runner(model_runner.ModelRunner):
        def init_torch_distributed(self):
            self.pre_model_load_memory, self.pp_group = gpu.free() / GIB, groups["pp_group"]

        def initialize(self):
            config = self.model_config
            gpu.weights = weights_gb * GIB // ranks
            self.model, self.dtype = _Weightless(), config.dtype
            window = getattr(config.hf_text_config, "sliding_window", None)
            self.sliding_window_size = window and window - 1
            self.prefill_aware_swa, self._token_oracle_manager = False, None
            self.init_memory_saver_adapter()
            self.layer_info = model_runner.resolve_layer_indices(
                model=self.model, model_config=config, is_draft_worker=False, draft_model_idx=None
            )
            self.configure_kv_cache_dtype()

    runner = Runner(ModelConfig.from_server_args(args), 0, 0, 0, args)
    forward = None
    if runner.spec_algorithm.is_speculative():
        from spectre.engine_patches.sglang_plugin import forward_hooks
        from spectre.engine_patches.sglang_plugin.forward import Forward

        forward_hooks.install()
        forward = Forward(SimpleNamespace(model_runner=runner))
    runner.alloc_memory_pool()
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    if forward:
        forward.capture()
    return runner, forward


class _Weightless(torch.nn.Module):
    shared_experts_config = None


def _plan_graphs(graphs):
    """Of a capture, only what allocates outside the graph: FlashInfer's plan for each size."""
    backend = _leaf(graphs.attn_backend)
    if type(backend).__name__ == "FlashInferAttnBackend":
        for size in graphs.capture_bs:
            rows = size * graphs.captured_req_width
            info = graphs.get_spec_info(rows)
            backend._prepare_cuda_graph_metadata(size, rows, graphs.capture_forward_mode, info)


def _leaf(backend):
    return getattr(backend, "full_attn_backend", backend)


def describe(runner):
    graphs = runner.decode_cuda_graph_runner
    return {
        "backend": type(_leaf(runner.attn_backend)).__name__,
        "mode": graphs.capture_forward_mode.name,
        "width": graphs.captured_req_width,
        "sizes": graphs.capture_bs,
        "workspace_share": _workspace_share(_leaf(runner.attn_backend), graphs),
    }


def _workspace_share(backend, graphs):
    """How much of FlashInfer's workspace the largest graph's plan takes, by SGLang's estimate."""
    from sglang.srt.layers.attention import flashinfer_backend

    if type(backend).__name__ != "FlashInferAttnBackend":
        return 0
    layer = backend.indices_updater_prefill
    need = backend._full_cg_prefill_workspace_bytes(
        graphs.max_bs,
        graphs.max_num_token,
        num_qo_heads=layer.num_qo_heads,
        num_kv_heads=layer.num_kv_heads,
        head_dim=layer.head_dim,
        device=0,
    )
    # That has a margin, and counts a tile once for each query head. FlashInfer counts KV heads.
    need /= flashinfer_backend.FULL_CG_PREFILL_WORKSPACE_MARGIN
    return need * layer.num_kv_heads / layer.num_qo_heads / len(backend.workspace_buffer)


def run(gpu, case):
    gpu.name = case["gpu"]
    with tempfile.TemporaryDirectory() as folder, gpu:
        Path(folder, "config.json").write_text(json.dumps(case["config"]))
        args = resolve(gpu, folder, case["flags"])
        runner, forward = start(gpu, args, case["weights_gb"])
    found = {
        "settings": args.resolved_dict(),
        "free": gpu.free(),
        "kv_tokens": runner.max_total_num_tokens,
        "requests": runner.max_running_requests,
        "reported_gb": runner.graph_memory_usage,
        "steps": [describe(runner)],
    }
    if forward:
        from spectre.engine_patches.sglang_plugin import graphs, memory

        found["width_limits"] = [forward.graphs.width_limit(size) for size in range(1, 1025)]
        found["state_slots"] = memory.state_slots(runner)
        for width in sorted(graphs.of(runner).batch_limits):
            with graphs.of(runner).using(width):
                found["steps"].append(describe(runner))
        for step in found["steps"]:
            step["host_lengths"] = forward.needs_host_lengths(step["width"])
    return found


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gpu = Gpu()
    gpu.install()
    from sglang.kernels.jit import utils

    utils.load_jit = mock.MagicMock()  # it would run nvcc
    import sglang.srt.layers.attention.flashinfer_backend
    import sglang.srt.managers.scheduler  # noqa: F401
    from sglang.srt.plugins import load_plugins

    load_plugins()
    gc.freeze()  # SGLang collects several times in a start
    for line in sys.stdin:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            continue
        try:
            found = run(gpu, json.loads(line))
        except Exception:
            found = {"error": traceback.format_exc()}
        print(json.dumps(found, default=str), file=answers, flush=True)
        os._exit(0)


if __name__ == "__main__":
    main()
