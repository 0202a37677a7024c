"""`spectre demo`: a real target, a real tail and the gateway, on this machine."""

import argparse
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp

from spectre.gateway.tools import stream
from spectre.gateway.tools.demo import llama_cpp, machine, models, sglang, showcase, vllm
from spectre.gateway.tools.demo.deployment import Deployment
from spectre.gateway.tools.demo.launch import ROLES, Launch
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError, log, run_tool

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: list[str]) -> int:
    return run_tool("demo", _demo, _arguments(argv))


def _demo(args: argparse.Namespace) -> int:
    launch = _prepare(args)
    logs = Path(tempfile.mkdtemp(prefix="spectre-demo-"))
    log(f"Logs are in {logs}")
    received = run_until_signalled(_run(launch, logs, serve=args.serve))
    shutil.rmtree(logs, ignore_errors=True)  # kept after a failure
    return 0 if received is None or args.serve else 128 + received


def _prepare(args: argparse.Namespace) -> Launch:
    """Everything that can be refused is refused before the long downloads."""
    if sys.platform != "linux":
        raise ToolError("the demo's engines need Linux")
    gpu_memory = _check_engines(args.target_engine, args.drafter_engine)
    _check_ports(args.port)
    find_drafter = llama_cpp.find_gguf if llama_cpp.is_gguf(args.drafter) else models.find
    found = {"target": models.find(args.target), "drafter": find_drafter(args.drafter)}
    local = models.find(args.local_drafter) if args.local_drafter else None
    if local and local.vocab_size != found["target"].vocab_size:
        raise ToolError(
            f"--local-drafter needs the target's vocabulary: {local.name} has {local.vocab_size}"
            f" tokens, and {args.target} has {found['target'].vocab_size}"
        )
    launch = Launch(
        found,
        args.dtype,
        args.mode or "auto",
        args.port,
        *machine.split_cores(),
        gpu_memory,
        args.drafter_engine,
        args.drafter_plugin,
        local_drafter=local,
        target_engine=args.target_engine,
    )
    if launch.interpreted and not args.mode:
        launch = replace(launch, mode="ordinary")  # `auto` goes by times
    launch.check_memory()
    on_cpu = launch.gpu_memory is None
    if on_cpu and not machine.has_compiler():
        log("warning: there is no C compiler (cc), so the engines will be much slower. Install gcc")
    if on_cpu and launch.target_cores == launch.other_cores:
        log("warning: the target and the drafter share one core, so drafts will gain little")
    models.download(found["drafter"])
    if args.drafter_engine == "llama.cpp":
        launch = replace(launch, models=found | {"drafter": llama_cpp.as_gguf(found["drafter"])})
    models.download(found["target"])
    if local:
        models.download(local)
    _check_ports(args.port)  # a download can take long
    for role, model in found.items():
        place = f"CPU {', '.join(map(str, launch.cores(role)))}" if on_cpu else "the GPU"
        log(f"The {role} is {model.name}, on {place}")
    if local:
        log(f"The target also runs {local.name} as its own drafter")
    if launch.interpreted:
        log("On a CPU, a vLLM target runs in Triton's interpreter: it is exact, but slow")
    return launch


def _check_engines(target: str, drafter: str) -> int | None:
    """Returns the free GPU memory, or None if they will run on the CPU."""
    engines = target, drafter
    if "sglang" in engines:
        sglang.require()
    if "llama.cpp" in engines:
        llama_cpp.find_server()
    program = vllm.find_program() if "vllm" in engines else None
    if program and target == "vllm":
        vllm.require_plugin(program)
    python = vllm.python_of(program) if program and "sglang" not in engines else None
    gpu_memory = machine.free_gpu_memory(python)
    if program and target != "vllm" and gpu_memory is None:
        vllm.require_plugin(program)
    if "sglang" in engines and gpu_memory is not None:
        machine.cuda_toolkit()
    return gpu_memory


def _check_ports(first: int) -> None:
    for port, role in enumerate(ROLES, first):
        machine.check_port(port, role)


async def _run(launch: Launch, logs: Path, *, serve: bool) -> None:
    os.sched_setaffinity(0, launch.cores("gateway"))  # the client stays off the target's cores
    async with stream.client() as session:
        deployment = Deployment(launch, session, logs)
        try:
            await deployment.start()
            if problem := await deployment.await_drafting():
                log(f"warning: going on without the drafter: {problem}")
            if serve:
                print(_invitation(launch), flush=True)
                await deployment.hold()
            else:
                await showcase.compare(session, launch)
        except (stream.AnswerError, aiohttp.ClientError) as error:
            await deployment.blame()
            raise ToolError(f"the request failed: {error}") from None
        finally:
            deployment.stop()


def _invitation(launch: Launch) -> str:
    url = launch.url("gateway")
    body = '{"model": "target", "messages": [{"role": "user", "content": "Hello"}]}'
    return (
        f"Serving the models target and drafter at {url}/v1 until Ctrl-C. Try:\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n"
        + (showcase.UNTIMED if launch.interpreted else f"  spectre bench --url {url}")
    )


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    if llama_cpp.is_gguf(args.drafter):
        if args.drafter_engine not in (None, "llama.cpp"):
            parser.error("a .gguf drafter needs --drafter-engine llama.cpp")
        args.drafter_engine = "llama.cpp"
    args.drafter_engine = args.drafter_engine or "sglang"
    if args.drafter_plugin and args.drafter_engine != "sglang":
        parser.error(
            f"--drafter-plugin is a plugin for SGLang, and the drafter is on {args.drafter_engine}"
        )
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spectre demo",
        description="Start a target, a drafter and the gateway on this machine, and show one"
        " answer with and without drafts.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--target", default=TARGET, metavar="MODEL", help=f"hub name or folder (default: {TARGET})")
    add(
        "--drafter",
        default=DRAFTER,
        metavar="MODEL",
        help=f"likewise, or a .gguf file (default: {DRAFTER})",
    )
    add(
        "--target-engine",
        choices=["sglang", "vllm"],
        default="sglang",
        help="vllm is the one on PATH, else that of `make vllm` (default: sglang)",
    )
    add(
        "--drafter-engine",
        choices=["sglang", "vllm", "llama.cpp"],
        help="llama.cpp needs llama-server (default: sglang, or llama.cpp for a .gguf file)",
    )
    add("--drafter-plugin", action="store_true", help="turn our plugin on in an SGLang drafter")
    add(
        "--local-drafter",
        metavar="MODEL",
        help="the target also runs this model as its own drafter, which is then the baseline",
    )
    add(
        "--dtype",
        choices=list(models.DTYPE_BYTES),
        help="of SGLang and vLLM (default: bfloat16 on a CPU, the model's own on a GPU)",
    )
    add(
        "--mode",
        choices=["auto", "ordinary", "parallel"],
        help="a forced mode drafts whether or not that pays (default: auto, or ordinary for a"
        " vLLM target on a CPU)",
    )
    add(
        "--port",
        type=_port,
        default=8000,
        metavar="N",
        help="the gateway's; the target gets N+1 and the drafter N+2 (default: 8000)",
    )
    add("--serve", action="store_true", help="send no request, and stay up until signalled")
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65533:
        raise argparse.ArgumentTypeError(f"expected a port from 1 to 65533, got {text!r}")
    return int(text)
