"""`spectre demo`: a real target, a real tail and the gateway, on this machine."""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.demo import llama_cpp, machine, models, showcase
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
        raise ToolError("the demo runs SGLang, which needs Linux")
    if importlib.util.find_spec("sglang") is None:
        raise ToolError("the demo needs SGLang: pip install 'spectre-gateway[sglang]'")
    _check_ports(args.port)
    on_llama_cpp = args.drafter_engine == "llama.cpp"
    if on_llama_cpp:
        llama_cpp.find_server()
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
        args.mode,
        args.port,
        *machine.split_cores(),
        machine.free_gpu_memory(),
        args.drafter_engine,
        args.drafter_plugin,
        local_drafter=local,
    )
    launch.check_memory()
    on_cpu = launch.gpu_memory is None
    if not on_cpu:
        machine.cuda_toolkit()
    if on_cpu and not machine.has_compiler():
        log("warning: there is no C compiler (cc), so the engines will be much slower. Install gcc")
    if on_cpu and launch.target_cores == launch.other_cores:
        log("warning: the target and the drafter share one core, so drafts will gain little")
    models.download(found["drafter"])
    if on_llama_cpp:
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
    return launch


def _check_ports(first: int) -> None:
    for port, role in enumerate(ROLES, first):
        machine.check_port(port, role)


async def _run(launch: Launch, logs: Path, *, serve: bool) -> None:
    os.sched_setaffinity(0, launch.cores("gateway"))  # the client stays off the target's cores
    url = launch.url("gateway")
    async with stream.client() as session:
        deployment = Deployment(launch, session, logs)
        try:
            await deployment.start()
            if problem := await deployment.await_drafting():
                log(f"warning: going on without the drafter: {problem}")
            if serve:
                print(_invitation(url), flush=True)
                await deployment.hold()
            else:
                exact, local = launch.dtype == "float32", launch.local_drafter is not None
                await showcase.compare(session, Endpoint(url), exact=exact, local=local)
        except (stream.AnswerError, aiohttp.ClientError) as error:
            await deployment.blame()
            raise ToolError(f"the request failed: {error}") from None
        finally:
            deployment.stop()


def _invitation(url: str) -> str:
    body = '{"model": "target", "messages": [{"role": "user", "content": "Hello"}]}'
    return (
        f"Serving the models target and drafter at {url}/v1 until Ctrl-C. Try:\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n"
        f"  spectre bench --url {url}"
    )


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    if llama_cpp.is_gguf(args.drafter):
        if args.drafter_engine == "sglang":
            parser.error("a .gguf drafter needs --drafter-engine llama.cpp")
        args.drafter_engine = "llama.cpp"
    args.drafter_engine = args.drafter_engine or "sglang"
    if args.drafter_plugin and args.drafter_engine != "sglang":
        parser.error("--drafter-plugin is a plugin for SGLang, and the drafter is on llama.cpp")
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
        "--drafter-engine",
        choices=["sglang", "llama.cpp"],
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
        help="of the SGLang engines (default: bfloat16 on a CPU, the model's own on a GPU)",
    )
    add(
        "--mode",
        choices=["auto", "ordinary", "parallel"],
        default="auto",
        help="a forced mode drafts whether or not that pays (default: auto)",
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
