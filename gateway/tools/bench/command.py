"""`spectre bench`: how much faster a running deployment is with drafts."""

import argparse
import asyncio
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from tqdm import tqdm

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.tools import profiles, stream
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.native_load import NativeUser
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.tables import render
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError, non_negative, run_tool

OWN_FIELDS = ("messages", "stream", "stream_options", "cache_salt", "n")
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
NATIVE_LOAD = 0.25


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.native_load and not args.native:
        parser.error("--native-load needs --native, the tail's model")
    return run_tool("bench", _bench, args)


def _bench(args: argparse.Namespace) -> int:
    sides = _sides(args.url, args.against)
    body = {"model": args.model} if args.model else {}
    body |= {"max_tokens": args.max_tokens, "temperature": args.temperature} | args.extra_body
    chosen = prompts.choose(prompts.load(args.prompts), args.per_group)
    work = Workload(chosen, body, args.concurrency, args.repeats, args.warm)
    if args.native:
        user = NativeUser(args.native, sides[1].server)
        work = replace(work, native=user, native_loads=args.native_load or (NATIVE_LOAD,))
    for flag, path in (("--json", args.json), ("--profile", args.profile)):
        if path:
            _check_output(flag, path, args.prompts)
    if args.json and args.profile and args.json.resolve() == args.profile.resolve():
        raise ToolError("--json and --profile need a file each")

    signal = run_until_signalled(_measure(work, sides))

    result = report(work, sides, interrupted=signal is not None)
    try:  # the file first: the terminal may be gone
        if args.json and any(side.trials or side.failures for side in sides):
            args.json.write_bytes(msgspec.json.encode(result) + b"\n")
    except OSError as error:
        raise ToolError(f"cannot write {args.json}: {error.strerror}") from None
    finally:
        print(render(result))
    if signal is not None:
        return 128 + signal
    if args.profile:
        profile = asyncio.run(_profile(sides[1].server, args.model))
        profile = profiles.with_interference(profile, sides[0], sides[1], args.concurrency)
        profiles.write(args.profile, profile)
    native_failed = any(window.errors for side in sides for window in side.windows)
    return 1 if native_failed or any(side.failures for side in sides) else 0


async def _measure(work: Workload, sides: list[Side]) -> None:
    total = len(work.prompts) * work.repeats * len(sides) * max(1, len(work.native_loads))
    logged = not sys.stderr.isatty()  # which keeps every redraw
    interval = 30 if logged else 0.1
    with tqdm(total=total, unit="answer", leave=logged, mininterval=interval, smoothing=0) as bar:
        async with stream.client() as session:
            await Run(session, work, bar.update).measure(sides)


async def _profile(gateway: Endpoint, model: str | None) -> Profile:
    async with stream.client() as session:
        return await profiles.fetch(session, gateway, model)


def _sides(main: tuple[str | None, str], against: list[tuple[str | None, str]]) -> list[Side]:
    """The baseline comes first, and --url second."""
    key = stream.api_key()
    if not against:
        name, server = main[0], Endpoint(main[1], key)
        sides = [Side("drafts off", server, drafts=False), Side(name or "drafts on", server)]
    else:
        named = [against[0], main, *against[1:]]
        sides = [Side(name or url.split("://")[1], Endpoint(url, key)) for name, url in named]
    if len({side.name for side in sides}) < len(sides):
        raise ToolError("two sides have the same name: tell them apart with NAME=URL")
    return sides


def _check_output(flag: str, path: Path, prompt_file: Path | None) -> None:
    """Before the run, and without touching an earlier result."""
    if path.is_dir() or not path.parent.is_dir():
        raise ToolError(f"cannot write {path}: {flag} needs a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ToolError(f"cannot write {path}: permission denied")
    if prompt_file and path.exists() and path.samefile(prompt_file):
        raise ToolError(f"{flag} would overwrite the prompts in {path}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spectre bench",
        description="Measure a running deployment with drafts against the same one without, or"
        " against other URLs.",
        epilog=f"An API key is read from {stream.KEY_VARIABLE} and sent to every side.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--url", type=_named_url, required=True, metavar="[NAME=]URL", help="the gateway")
    add(
        "--against",
        type=_named_url,
        action="append",
        default=[],
        metavar="[NAME=]URL",
        help="compare with this instead of drafts off; repeatable, and the first is the baseline",
    )
    add("--model", help="the model to ask for (default: each server's first)")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="Spec-Bench, ShareGPT, OpenAI messages or plain lines (default: 12 built in)",
    )
    add("--per-group", type=_count, metavar="N", help="prompts from each group (default: all)")
    add("--max-tokens", type=_count, default=96, metavar="N", help="per answer (default: 96)")
    add("--temperature", type=non_negative, default=0.0, metavar="T", help="default: 0, greedy")
    add("--concurrency", type=_count, default=1, metavar="N", help="streams at once (default: 1)")
    add("--repeats", type=_count, default=1, metavar="N", help="of each prompt (default: 1)")
    add("--warm", action="store_true", help="prefill each prompt first, untimed")
    add("--extra-body", type=_extra_body, default={}, metavar="JSON", help="added to each request")
    add("--native", metavar="MODEL", help="also play a native user of this tail, and measure both")
    add(
        "--native-load",
        type=shares,
        metavar="PERCENT,...",
        help="how much of the time that user keeps the tail busy; several make a sweep"
        " (default: 25)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the result here")
    add("--profile", type=Path, metavar="FILE", help="write the times here, for `spectre plan`")
    return parser


def _named_url(text: str) -> tuple[str | None, str]:
    named = re.fullmatch(r"([^=/]+)=(.*)", text)
    name, url = named.groups() if named else (None, text)
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment:
        raise argparse.ArgumentTypeError("expected a URL like http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise argparse.ArgumentTypeError(f"put the key in {stream.KEY_VARIABLE}, not in the URL")
    return name, url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def shares(text: str) -> tuple[float, ...]:
    words = [word.strip().removesuffix("%") for word in text.split(",")]
    if not all(word.isdecimal() and int(word) <= 100 for word in words):
        raise argparse.ArgumentTypeError(
            f"expected whole percentages from 0 to 100, like 0,25,50, got {text!r}"
        )
    return tuple(dict.fromkeys(int(word) / 100 for word in words))


def _extra_body(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    for field in body:
        if field in OWN_FIELDS:
            raise argparse.ArgumentTypeError(f"the benchmark decides {field!r} itself")
        if field in LENGTH_FIELDS:
            raise argparse.ArgumentTypeError(f"use --max-tokens instead of {field!r}")
    if not isinstance(body.get("min_tokens", 0), int):
        raise argparse.ArgumentTypeError("'min_tokens' must be a whole number")
    return body
