"""`spectre serve`: the command line."""

import argparse
import contextlib
import dataclasses
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import uvloop

from spectre.gateway.config import values
from spectre.gateway.config.reload import ConfigSource
from spectre.gateway.config.schema import Address, Config, ConfigError, Model
from spectre.gateway.proxy.client import check_aiohttp
from spectre.gateway.server import listeners, logs, supervisor
from spectre.gateway.server.signals import SIGNALS

T = TypeVar("T")

_MAX_WORKERS = 256


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


url_flag = flag_type(values.url)


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """The two ways to name a deployment: a config file, or one target and its drafters."""
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--config", type=Path, metavar="FILE", help="`serve` reloads it on a change"
    )
    source.add_argument(
        "--target", type=url_flag, metavar="URL", help="served as the model `target`"
    )
    add(
        "--drafter",
        type=url_flag,
        action="extend",
        nargs="+",
        default=[],
        metavar="URL",
        help="with --target: replicas of the model `drafter`",
    )
    add("--port", type=flag_type(values.port), metavar="N", help="with --target; default 8000")


def parse_flags(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if args.config and (args.drafter or args.port):
        parser.error("--drafter and --port go with --target; a config has `drafters` and `listen`")
    return args


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="spectre serve", description="Runs the gateway.")
    add_config_flags(parser)
    add = parser.add_argument
    add("--workers", type=flag_type(values.count), default=1, metavar="N", help="default 1")
    add("--log-level", choices=("debug", "info", "warning", "error"), default="info")
    add("--log-format", choices=("json", "text"), help="default: text on a terminal, else json")
    add("--access-log", action="store_true", help="log a line for each request")
    args = parse_flags(parser, argv)
    if args.workers > _MAX_WORKERS:
        parser.error(f"--workers takes at most {_MAX_WORKERS}")
    return args


def config_from_flags(args: argparse.Namespace) -> Config:
    drafters = ("drafter",) if args.drafter else ()
    models = {"target": Model((args.target,), drafters, named=False)}
    if args.drafter:
        models["drafter"] = Model(tuple(args.drafter), named=False)
    config = Config(models)
    return dataclasses.replace(config, listen=Address("127.0.0.1", args.port or config.listen.port))


def allow_more_files() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 1 << 16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(argv: list[str]) -> int:
    args = _arguments(argv)
    logs.configure(args.log_level, args.log_format, args.access_log)
    try:
        check_aiohttp()
        source = ConfigSource(args.config) if args.config else None
        config = source.config if source else config_from_flags(args)
        # Held until there are handlers: an early SIGHUP would otherwise end the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        sockets = listeners.bind(config, args.workers)
    except ConfigError as error:
        print(f"spectre serve: {error}", file=sys.stderr)
        return 1
    allow_more_files()
    # An engine in the same container may have set these for its own metrics.
    for variable in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(variable, None)
    if args.workers > 1:
        supervisor.run(config, source, sockets)
    else:
        from spectre.gateway.server import worker

        uvloop.run(worker.serve(config, source, sockets[0]))
    return 0
