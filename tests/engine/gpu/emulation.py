"""A second SGLang plugin, for tests: a CPU engine takes the code paths of a GPU.

Triton's kernels run under its interpreter, graphs are recorded, and FlashInfer's kernels are torch.
"""

import contextlib
import functools
import os
from pathlib import Path
from types import SimpleNamespace

import torch

GRAPHS = "EMULATION_GRAPHS"


def environment(folder):
    info = folder / "emulation-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: emulation\nVersion: 0\n")
    entry = f"[sglang.srt.plugins]\nemulation = {__name__}:register\n"
    (info / "entry_points.txt").write_text(entry)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[3])])}


def register():
    from spectre.engine_patches.sglang_plugin import widths

    widths.any_width = lambda: False
    _interpret_triton()
    _replace_flashinfer()
    _keep_lora_backend()
    _withhold_host_lengths()
    _pad_as_on_a_gpu()
    if os.environ.get(GRAPHS):
        _record_graphs()


def _interpret_triton():
    """Not by TRITON_INTERPRET, which would have to be set before SGLang is imported."""
    from triton import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    from tests.engine.gpu.recording import kernel

    interpreted = functools.cache(InterpretedFunction)

    def widened(value):
        """The interpreter has no bf16 arithmetic. Only attention sinks come in that type here."""
        return value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value

    def run(function, *args, **kwargs):
        return interpreted(function.fn).run(*map(widened, args), **kwargs)

    JITFunction.run = kernel(run)
    JITFunction.__call__ = lambda self, *a, **k: interpreted(self.fn)(*a, **k)


class _HostTorch:
    """torch for modules that ask for "cuda" by name, or for pinned memory."""

    def __getattr__(self, name):
        def on_host(*args, device=None, pin_memory=False, **kwargs):
            return getattr(torch, name)(*args, **kwargs)

        return on_host if name in ("arange", "empty", "tensor", "zeros") else getattr(torch, name)


def _replace_flashinfer():
    from sglang.srt.layers.attention import flashinfer_backend

    from tests.engine.gpu import wrappers

    vars(flashinfer_backend).update(
        torch=_HostTorch(),
        BatchDecodeWithPagedKVCacheWrapper=wrappers.Decode,
        BatchPrefillWithPagedKVCacheWrapper=wrappers.Prefill,
        BatchPrefillWithRaggedKVCacheWrapper=wrappers.Prefill,
    )
    os.environ["SGLANG_FLASHINFER_USE_PAGED"] = "1"


def _withhold_host_lengths():
    """A step gets the host's lengths only if it says that it needs them."""
    from spectre.engine_patches.sglang_plugin.forward import Forward

    run = Forward.run

    def without(forward, batch, layout, tokens):
        known = batch.seq_lens_cpu
        batch.seq_lens_sum = None
        if not forward.needs_host_lengths(layout.width):
            batch.seq_lens_cpu = None
        result = run(forward, batch, layout, tokens)
        batch.seq_lens_cpu = known
        return result

    Forward.run = without


def _pad_as_on_a_gpu():
    """DP attention asks a back end for its padding by another name on a CPU."""
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

    AttentionBackend.get_cpu_graph_seq_len_fill_value = lambda backend: (
        backend.get_cuda_graph_seq_len_fill_value()
    )


def _keep_lora_backend():
    """A GPU's default, whose kernels are Triton's, in the place of the CPU platform's."""
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.lora.backend import chunked_backend

    from spectre.engine_patches.cpu.platform import CpuPlatform

    defaults = CpuPlatform.apply_server_args_defaults

    def apply(platform, args):
        chosen = args.lora_backend
        defaults(platform, args)
        args.lora_backend = chosen

    CpuPlatform.apply_server_args_defaults = apply
    lora_tuning_config.get_device_name = lambda: "CPU"
    chunked_backend.torch = _HostTorch()


def _record_graphs():
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as runners
    from sglang.srt.platforms.interface import PlatformCapabilities

    from spectre.engine_patches.cpu import layers, llama, platform, stand_ins
    from tests.engine.gpu import recording

    platform.CpuPlatform.capabilities = PlatformCapabilities(graph_capture=True)
    platform.CpuPlatform.get_graph_runner_cls = lambda _: runners.DecodeCudaGraphRunner
    # SGLang gives a CPU graphs only under torch.compile, and only for DECODE.
    compiling = SimpleNamespace(capture=SimpleNamespace(enable_torch_compile=True))
    cuda_graph_setup.get_flags = lambda: compiling
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    torch.cpu.is_current_stream_capturing = lambda: False
    vars(runners).update(
        resolve_decode_backend=recording.GraphBackend,
        get_or_create_global_graph_capture_stream=lambda: None,
        graph_capture=lambda stream: contextlib.nullcontext(SimpleNamespace(stream=stream)),
        freeze_gc=contextlib.nullcontext,
    )
    layers.pack = llama.fuse = lambda *_, **__: None  # their C kernels would not be recorded
    FusedMoE.forward = recording.kernel(FusedMoE.forward)  # in torch it reads the routing
    for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"):
        setattr(GroupCoordinator, name, recording.kernel(getattr(GroupCoordinator, name)))
    dp_attention.memcpy = recording.kernel(dp_attention.memcpy)
    for functions in stand_ins.KERNELS.values():
        functions.update({name: recording.kernel(each) for name, each in functions.items()})
