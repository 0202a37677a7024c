"""A vLLM platform plugin, for tests: the official wheel, which is built for CUDA, on a CPU.

The server, scheduler, prefix cache and model runner are vLLM's own. Only the C++ operations that
its CPU platform expects are written out in torch, for dense causal models.

`environment` makes vLLM load it.
"""

import os
import shutil

FLAGS = (
    *("--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}'),
    *("--kv-cache-memory-bytes", 1 << 29, "--max-num-seqs", 16),
)


def environment(folder):
    info = folder / "vllm_on_cpu-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm_on_cpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\non_cpu = vllm_on_cpu:platform\n"
        "[vllm.general_plugins]\nllama = vllm_on_cpu:register_llama\n"
    )
    shutil.copy(__file__, folder)
    return {
        "PYTHONPATH": str(folder),
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no further process for the one worker
        # It stays on loopback, and reports to nobody.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }


def platform():
    return f"{__name__}.Platform"


def register_llama():
    """Given only its name, vLLM would import itself once more, in a process that inspects it."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def __getattr__(name):
    """vLLM's platforms cannot be imported while it is still choosing one."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def check_and_update_config(cls, vllm_config):
            super().check_and_update_config(vllm_config)
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # or all is imported again

        @classmethod
        def register_triton_kernel_overrides(cls):
            """A worker calls this before any of the operations."""
            import torch
            from vllm import _custom_ops as ops

            super().register_triton_kernel_overrides()
            torch.ops._C.init_cpu_memory_env = lambda nodes: None
            torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
            torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
            torch.ops._C.fused_gumbel_argmax = _draw
            ops.cpu_attn_get_scheduler_metadata = lambda **_: None
            ops.cpu_attn_reshape_and_cache = _write_cache
            ops.cpu_attention_with_kv_cache = _attend

    return Platform


def _draw(logits, seeds):
    import torch

    rows = zip(logits.softmax(-1), seeds.tolist(), strict=True)
    return torch.cat(
        [p.multinomial(1, generator=torch.Generator().manual_seed(s)) for p, s in rows]
    )


def _rows(query_start_loc):
    """Each request's rows in the batch."""
    starts = query_start_loc.tolist()
    return map(slice, starts, starts[1:])


def _map_slots(query_start_loc, positions, block_table, slots, block_size):
    for blocks, rows in zip(block_table, _rows(query_start_loc), strict=False):
        slots[rows] = blocks[positions[rows] // block_size] * block_size
        slots[rows] += positions[rows] % block_size


def _write_cache(key, value, key_cache, value_cache, slots, isa, **_):
    """A cache is [blocks, heads, block size, head size]."""
    block, offset = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[block, :, offset] = key[: len(slots)]
    value_cache[block, :, offset] = value[: len(slots)]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **more):
    import torch

    size = key_cache.shape[2]
    requests = zip(_rows(query_start_loc), more["block_table"], seq_lens.tolist(), strict=False)
    for rows, blocks, length in requests:
        positions = torch.arange(length)
        places = blocks[positions // size], slice(None), positions % size
        sees = positions <= positions[-len(query[rows]) :, None]
        heads_first = (
            t.transpose(0, 1) for t in (query[rows], key_cache[places], value_cache[places])
        )
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, sees, scale=more["scale"], enable_gqa=True
        ).transpose(0, 1)
