"""`spectre check`: says what to fix on each server of a deployment, and tests its answers."""

import argparse
import asyncio
from dataclasses import replace

from spectre.gateway.config import loader, values
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Config, ConfigError, Url
from spectre.gateway.failures.causes import describe
from spectre.gateway.proxy.replica import endpoint_of
from spectre.gateway.proxy.resolve import resolve
from spectre.gateway.server import command as serve
from spectre.gateway.tools import stream
from spectre.gateway.tools.check import pairs
from spectre.gateway.tools.check.answers.run import check_answers
from spectre.gateway.tools.check.diagnosis import Examination, Report
from spectre.gateway.tools.terminal import printable, run_tool

_AT_ONCE = 16  # servers


async def examine(config: Config) -> list[Report]:
    """One report for each replica and for each engine behind a router, in the config's order."""
    turns = asyncio.Semaphore(_AT_ONCE)

    async def server(name: str, url: Url, endpoint: Endpoint) -> Report:
        async with turns:
            return await Examination(session, config, name, url, endpoint).run()

    async def replicas(name: str, url: Url) -> list[Report]:
        try:
            hosts = await resolve(url.address.host)
        except OSError as error:
            return [Report(name, str(url), faults=[f"cannot resolve its name: {describe(error)}"])]
        endpoints = (endpoint_of(config.models[name], url, host) for host in hosts)
        found = await asyncio.gather(*(server(name, url, each) for each in endpoints))
        behind = dict.fromkeys(engine for report in found for engine in report.behind)
        return found + await asyncio.gather(*(server(name, values.url(e.url), e) for e in behind))

    # A new connection for each question, so that a load balancer shows several engines.
    async with stream.client() as session:
        urls = [(name, url) for name, model in config.models.items() for url in model.urls]
        groups = await asyncio.gather(*(replicas(name, url) for name, url in urls))
        reports = [report for group in groups for report in group]
        await pairs.compare(session, config, reports)
    return reports


async def _check(config: Config, *, answers: bool, reference: Url | None) -> bool:
    """Prints each report as soon as it is known. True if none has a fault."""
    reports = await examine(config)
    for report in reports:
        _show(report)
    targets = [report for report in reports if answers and report.model in _drafted(config)]
    for target in (each for each in targets if not each.behind):
        reports.append(await check_answers(target, reference))
        _show(reports[-1])
    return not any(report.faults for report in reports)


def _drafted(config: Config) -> list[str]:
    return [name for name, model in config.models.items() if model.is_target and not model.shadow]


def _show(report: Report) -> None:
    about = f": {report.about}" if report.about else ""
    lines = [
        f"{'FAULT' if report.faults else 'ok':<6}{report.model} at {report.url}{about}",
        *(f"      - {fault}" for fault in report.faults),
        *(f"      - hazard: {hazard}" for hazard in report.hazards),
        *(f"      - advice: {advice}" for advice in report.advice),
    ]
    print(*map(printable, lines), sep="\n", flush=True)


def _show_models(config: Config) -> None:
    for name, model in config.models.items():
        drafters = f", with drafts from {', '.join(model.drafters)}" if model.drafters else ""
        if model.shadow:
            share = f"{100 * model.shadow:g}% of answers"
            drafters = f", in shadow mode, with {share} replayed on {', '.join(model.drafters)}"
        print(printable(f"      {name} at {', '.join(map(str, model.urls))}{drafters}"))


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="spectre check",
        description="Takes the deployment that `spectre serve` would, and probes each of its"
        " servers. It changes nothing on them. The exit status is 1 if it finds a fault.",
    )
    serve.add_config_flags(parser)
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--offline", action="store_true", help="probe no server")
    text = "also send each target requests with and without drafts, and compare the answers"
    depth.add_argument("--answers", action="store_true", help=text)
    text = "with --answers: a stock server of the same engine and model, to compare with"
    parser.add_argument("--reference", type=serve.url_flag, metavar="URL", help=text)
    args = serve.parse_flags(parser, argv)
    if args.reference and not args.answers:
        parser.error("--reference goes with --answers")
    return args


def _config(args: argparse.Namespace) -> Config:
    config = loader.load(args.config) if args.config else serve.config_from_flags(args)
    if args.answers and args.target and not args.drafter:  # the drafts are our own
        target = replace(config.models["target"], lookup="on")
        config = replace(config, models={"target": target})
    drafted = _drafted(config)
    if args.answers and not drafted:
        raise ConfigError("--answers has nothing to test: no model in the config gets drafts")
    if args.reference and len(drafted) > 1:
        raise ConfigError(f"--reference is of one model, and {', '.join(drafted)} all get drafts")
    return config


def _run(args: argparse.Namespace) -> int:
    config = _config(args)
    valid = f"{args.config} is valid" if args.config else "The flags are valid"
    print(printable(f"{valid}; the gateway would listen on {config.listen}"), flush=True)
    if args.offline:
        _show_models(config)
        return 0
    sound = asyncio.run(_check(config, answers=args.answers, reference=args.reference))
    return 0 if sound else 1


def main(argv: list[str]) -> int:
    return run_tool("check", _run, _arguments(argv))
