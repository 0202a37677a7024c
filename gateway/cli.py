"""The `spectre` command. Each subcommand is imported only when it runs."""

import argparse
import importlib
import sys
from importlib.metadata import version

COMMANDS = {
    "serve": ("server.command", "run the gateway"),
    "check": ("tools.check.command", "probe a deployment's servers, and test its answers"),
    "demo": ("tools.demo.command", "start real engines and a gateway on this machine"),
    "bench": ("tools.bench.command", "measure a running deployment"),
    "shadow": ("tools.shadow.command", "measure drafters on a log of answers"),
    "plan": ("tools.plan.command", "predict a fleet's speed-up, by simulation"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="spectre",
        description="Speeds up a busy large model by borrowing idle small models as drafters.",
    )
    parser.add_argument("--version", action="version", version=version("spectre-gateway"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    return int(importlib.import_module(f"spectre.gateway.{module}").main(argv[1:]))
