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


def load(gpu, args, weights_gb):
    """Returns the target's runner. A head's weights count among the target's."""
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

    def init_torch_distributed(runner):
        runner.pre_model_load_memory, runner.pp_group = gpu.free() / GIB, groups["pp_group"]

    def initialize(runner):
        config, is_draft = runner.model_config, runner.is_draft_worker
        gpu.weights = weights_gb * GIB // ranks
        runner.model, runner.dtype = _Weightless(), config.dtype
        window = getattr(config.hf_text_config, "sliding_window", None)
        runner.sliding_window_size = window and window - 1
        runner.prefill_aware_swa, runner._token_oracle_manager = False, None
        runner.init_memory_saver_adapter()
        runner.layer_info = model_runner.resolve_layer_indices(
            model=runner.model, model_config=config, is_draft_worker=is_draft, draft_model_idx=None
        )
        runner.configure_kv_cache_dtype()

    model_runner.ModelRunner.init_torch_distributed = init_torch_distributed
    model_runner.ModelRunner.initialize = initialize
    return model_runner.ModelRunner(ModelConfig.from_server_args(args), 0, 0, 0, args)


def start(runner):
    """As a scheduler does, from the pools to the graphs. Returns our part."""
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
    return forward


def start_with_head(runner):
    """The same under EAGLE3 or NEXTN. Returns SGLang's worker."""
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.speculative import eagle_worker_v2, spec_utils

    spec_utils.get_self_pp_group = lambda: get_parallel().pp_group
    eagle_worker_v2.get_pp_stage_load_group = lambda: None
    eagle_worker_v2.EagleDraftWorker.init_lm_head = lambda _: None
    target = SimpleNamespace(model_runner=runner, random_seed=0, device=runner.device)
    make = runner.spec_algorithm.create_worker(runner.server_args)
    worker = make(runner.server_args, 0, 0, target)
    runner.alloc_memory_pool(draft_parallel_layout=worker.draft_parallel_layout)
    worker.alloc_memory_pool(
        runner.memory_pool_config, runner.req_to_token_pool, runner.token_to_kv_pool_allocator
    )
    runner.init_attention_backends()
    worker.init_attention_backends()
    runner.init_cuda_graphs()
    worker.init_cuda_graphs()
    return worker


class _Weightless(torch.nn.Module):
    shared_experts_config = None

    def set_eagle3_layers_to_capture(self, layers):
        pass


def _plan_graphs(graphs):
    """Of a capture, only what allocates outside the graph: FlashInfer's plan for each size."""
    backend = _leaf(graphs.attn_backend)
    if type(backend).__name__ == "FlashInferAttnBackend":
        for size in graphs.capture_bs:
            rows = size * graphs.captured_req_width
            info = None if graphs.model_runner.is_draft_worker else graphs.get_spec_info(rows)
            backend._prepare_cuda_graph_metadata(size, rows, graphs.capture_forward_mode, info)


def _leaf(backend):
    return getattr(backend, "full_attn_backend", backend)


def describe(runner, graphs=None):
    graphs = graphs or runner.decode_cuda_graph_runner
    assert graphs.attn_backend is runner.attn_backend
    return {
        "backend": type(_leaf(runner.attn_backend)).__name__,
        "mode": graphs.capture_forward_mode.name,
        "width": graphs.captured_req_width,
        "sizes": graphs.capture_bs,
        "workspace_share": _workspace_share(_leaf(runner.attn_backend), graphs),
    }


def describe_with_head(worker):
    """The three phases of a step, as they are set up now."""
    from sglang.srt.managers.overlap_utils import decide_needs_cpu_seq_lens

    runner, drafter = worker.target_worker.model_runner, worker.draft_worker
    mask = runner.attn_backend.verify_mask
    return {
        "draft": {
            "backend": type(drafter.draft_attn_backend).__name__,
            "steps": drafter.speculative_num_steps,
            "sizes": drafter.cuda_graph_runner.capture_bs,
        },
        "verify": describe(runner),
        "extend": describe(drafter.draft_runner, drafter.cuda_graph_runner_for_draft_extend),
        "mask": mask and [mask.mode.name, mask.max_bs, len(mask.buffer)],
        "host_lengths": decide_needs_cpu_seq_lens(worker.spec_v2_attn_backends),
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
    from sglang.srt.arg_groups.overrides import max_speculative_num_draft_tokens
    from sglang.srt.plugins import load_plugins

    gpu.name = case["gpu"]
    os.environ.update(case["env"])
    load_plugins()
    with tempfile.TemporaryDirectory() as folder, gpu:
        Path(folder, "config.json").write_text(json.dumps(case["config"]))
        flags = case["flags"]
        if case["head"]:
            Path(folder, "head").mkdir()
            Path(folder, "head", "config.json").write_text(json.dumps(case["head"]))
            flags += "--speculative-draft-model-path", Path(folder, "head")
        args = resolve(gpu, folder, flags)
        found = {"settings": args.resolved_dict(), "widest": max_speculative_num_draft_tokens(args)}
        if case["only_arguments"]:
            return found
        runner = load(gpu, args, case["weights_gb"])
        has_head = runner.spec_algorithm.is_eagle()
        started = start_with_head(runner) if has_head else start(runner)
    return found | {
        "free": gpu.free(),
        "kv_tokens": runner.max_total_num_tokens,
        "requests": runner.max_running_requests,
        "reported_gb": runner.graph_memory_usage,
        **(_steps_with_head(started) if has_head else _steps(runner, started)),
    }


def _steps_with_head(worker):
    from sglang.srt.managers import tokenizer_manager

    pool = worker.target_worker.model_runner.token_to_kv_pool
    found = {
        "steps": [describe_with_head(worker)],
        "reserved_tokens": tokenizer_manager.compute_num_reserved_tokens(),
        "index_tail": getattr(pool, "tail_extra_slots", None),
    }
    if stacked := vars(worker).get("verifier"):
        found["width_limits"] = [stacked.width_limit(size) for size in range(1, 1025)]
        for width in stacked.graphs.widths[1:]:
            with stacked.graphs.using(width):
                found["steps"].append(describe_with_head(worker))
    return found


def _steps(runner, forward):
    found = {"steps": [describe(runner)]}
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
    import sglang.srt.managers.scheduler
    import sglang.srt.speculative.eagle_worker_v2  # noqa: F401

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
