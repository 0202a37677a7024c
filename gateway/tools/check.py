"""`spectre check`: validates a config file, then says what to fix on each of its servers."""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from spectre.gateway import config_file
from spectre.gateway.causes import describe
from spectre.gateway.config import Config, ConfigError, Url
from spectre.gateway.proxy.replica import endpoint_of
from spectre.gateway.proxy.resolve import resolve
from spectre.gateway.tools.diagnosis import Examination, Report
from spectre.gateway.tools.terminal import note, printable

_AT_ONCE = 16  # servers


async def examine(config: Config) -> list[Report]:
    """One report for each replica, in the config's order."""
    turns = asyncio.Semaphore(_AT_ONCE)

    async def replica(name: str, url: Url, host: str) -> Report:
        async with turns:
            endpoint = endpoint_of(config.models[name], url, host)
            return await Examination(session, config, name, url, endpoint).run()

    async def replicas(name: str, url: Url) -> list[Report]:
        try:
            hosts = await resolve(url.address.host)
        except OSError as error:
            return [Report(name, str(url), faults=[f"cannot resolve its name: {describe(error)}"])]
        return await asyncio.gather(*(replica(name, url, host) for host in hosts))

    # A new connection for each question, so that a load balancer shows several engines.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        urls = [(name, url) for name, model in config.models.items() for url in model.urls]
        groups = await asyncio.gather(*(replicas(name, url) for name, url in urls))
    reports = [report for group in groups for report in group]
    _compare_vocabularies(config, reports)
    return reports


def _compare_vocabularies(config: Config, reports: list[Report]) -> None:
    known = [report for report in reports if report.fingerprint]
    for target in known:
        for tail in known:
            drafts = tail.model in config.models[target.model].drafters
            if drafts and tail.fingerprint != target.fingerprint:
                target.advice.append(
                    f"the drafter {tail.model} at {tail.url} has another vocabulary, so its"
                    " drafts are translated: one from this model's family would guess better"
                )


def _lines(report: Report) -> Iterator[str]:
    about = f": {report.about}" if report.about else ""
    yield f"{'FAULT' if report.faults else 'ok':<6}{report.model} at {report.url}{about}"
    yield from (f"      - {fault}" for fault in report.faults)
    yield from (f"      - advice: {advice}" for advice in report.advice)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="spectre check",
        description="Validates a config file, then probes each of its servers. It changes nothing"
        " on them. The exit status is 1 if it finds a fault.",
    )
    parser.add_argument("--config", type=Path, required=True, metavar="FILE")
    parser.add_argument("--offline", action="store_true", help="probe no server")
    args = parser.parse_args(argv)
    try:
        config = config_file.load(args.config)
    except ConfigError as error:
        note(f"spectre check: {error}")
        return 1
    print(printable(f"{args.config} is valid; the gateway would listen on {config.listen}"))
    if args.offline:
        for name, model in config.models.items():
            drafters = f", with drafts from {', '.join(model.drafters)}" if model.drafters else ""
            if model.shadow:
                share = f"{100 * model.shadow:g}% of answers"
                drafters = f", in shadow mode, with {share} replayed on {', '.join(model.drafters)}"
            print(printable(f"      {name} at {', '.join(map(str, model.urls))}{drafters}"))
        return 0
    try:
        reports = asyncio.run(examine(config))
    except KeyboardInterrupt:
        return 130
    for report in reports:
        print(*map(printable, _lines(report)), sep="\n")
    return 1 if any(report.faults for report in reports) else 0
