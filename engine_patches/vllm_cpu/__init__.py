"""A platform that lets the official vLLM wheel, which is built for CUDA, run on a CPU.

By default it runs the GPU's own model runner, with its Triton kernels in Triton's interpreter. That
is for exactness, not speed. VLLM_USE_V2_MODEL_RUNNER=0 takes the older runner, which needs no
Triton, is several times faster, and can only be a tail.
"""

import os

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_DEFAULTS = {
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no further process for a single worker
    START_METHOD: "fork",  # or all is imported again
    "VLLM_HOST_IP": "127.0.0.1",  # for the sockets between its own processes
    "GLOO_SOCKET_IFNAME": "lo",
}
# vLLM uses Triton without a GPU's driver only if it is told that it may see no GPU.
_INTERPRETER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def activate() -> str | None:
    """vLLM's platform entry point. It stays out of the way unless SPECTRE_CPU=1."""
    if os.environ.get("SPECTRE_CPU") != "1":
        return None
    os.environ.update(_DEFAULTS | dict(os.environ))
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0":
        os.environ.update(_INTERPRETER)
    return "spectre.engine_patches.vllm_cpu.platform.Platform"
