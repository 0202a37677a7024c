"""The gateway beside nginx, sglang-router and LiteLLM, in front of one scripted backend.

Each proxy has the same core to itself; the load and the backend share another. The proxies take
turns in every round, and those that wait are suspended. With --against, the one other proxy is the
gateway of another checkout.
"""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import uvloop

from benchmarks.harness import results
from benchmarks.harness.results import spread
from benchmarks.proxy import load, servers
from benchmarks.proxy.load import Rate, Requests
from benchmarks.proxy.servers import Server


class Load(NamedTuple):
    connections: int = 32
    flood_streams: int = 64
    paced_streams: int = 200


PACED_STEP = 0.02
# This fills LiteLLM's core, and it keeps up with the paced streams. With more, a measurement would
# end on a backlog of half-done work, and count it short.
LOADS = {"litellm": Load(4, 2, 8)}
OTHER = "the other checkout"
NOISE = 0.05  # by which this checkout may be worse than the other, at the median of the rounds

Start = Callable[[Path, Server, int], Server]
Ratios = dict[str, list[float]]  # over the other checkout, by what was measured
PROXIES: dict[str, Start] = {
    "spectre": lambda folder, backend, core: servers.Gateway(folder, [backend], core),
    "nginx": servers.nginx,
    "sglang-router": servers.router,
    "litellm": servers.litellm,
}


class Turn(NamedTuple):
    alone: Requests  # one request at a time
    loaded: Rate
    flood: Rate  # the backend writes events as fast as it can
    paced: Rate  # one event for each stream and step, so that no read brings two
    megabytes: float  # with the paced streams open


async def _events(server: Server, count: int, step: float, seconds: int) -> tuple[Rate, float]:
    async with load.streams(server, count, step) as opened:
        return await load.events(server, opened, seconds), server.megabytes()


def _settle(server: Server) -> None:
    """Waits out the work that the last measurement left behind."""
    for _ in range(100):
        before = server.cpu_seconds()
        time.sleep(0.1)
        if server.cpu_seconds() - before < 0.005:
            return


def _turn(server: Server, size: Load, seconds: int, folder: Path) -> Turn:
    _settle(server)
    alone = load.requests(server, 1, seconds, folder)
    loaded = load.requests(server, size.connections, seconds, folder).rate
    _settle(server)
    paced, megabytes = uvloop.run(_events(server, size.paced_streams, PACED_STEP, seconds))
    _settle(server)
    flood, _ = uvloop.run(_events(server, size.flood_streams, 0, seconds))
    _settle(server)
    return Turn(alone, loaded, flood, paced, megabytes)


@contextlib.contextmanager
def _only(server: Server, proxies: list[Server]) -> Iterator[None]:
    waiting = [p for proxy in proxies if proxy is not server for p in proxy.family()]
    for process in waiting:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in waiting:
            process.send_signal(signal.SIGCONT)


def measure(
    starts: dict[str, Start], rounds: int, seconds: int
) -> tuple[dict[str, list[Turn]], Ratios]:
    """The turns, and beside another checkout the ratios of many short ones."""
    ours, theirs = servers.take_cores()
    with servers.workspace() as (folder, stack):
        backend = stack.enter_context(servers.backend(folder, ours)).wait()
        proxies = {
            name: stack.enter_context(start(folder, backend, theirs))
            for name, start in starts.items()
        }
        for proxy in proxies.values():
            load.requests(proxy.wait(), 4, 3, folder)  # warm-up
        sides = {"direct": backend, **proxies}
        turns: dict[str, list[Turn]] = {name: [] for name in sides}
        for number in range(rounds):
            # In both orders, so that a drift of the machine favours none.
            for name, server in list(sides.items())[:: -1 if number % 2 else 1]:
                print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
                with _only(server, list(proxies.values())):
                    turns[name].append(_turn(server, LOADS.get(name, Load()), seconds, folder))
        return turns, _short_turns(*sides.values()) if OTHER in sides else {}


def _short_turns(backend: Server, *proxies: Server) -> Ratios:
    latencies = load.in_turns([backend, *proxies], load.latency)
    floods = load.in_turns([*proxies], load.flood_seconds)
    return {
        "added latency": [(ours - direct) / (other - direct) for direct, ours, other in latencies],
        "time for each event, flood": [ours / other for ours, other in floods],
    }


def report(turns: dict[str, list[Turn]], ratios: Ratios) -> int:
    def pairs(name: str, other: str) -> Iterator[tuple[Turn, Turn]]:
        return zip(turns[name], turns[other], strict=True)

    rows: dict[str, tuple[Callable[[Turn, Turn], float], int]] = {
        "Added latency, p50, ms": (lambda t, direct: t.alone.p50_ms - direct.alone.p50_ms, 3),
        "Added latency, p99, ms": (lambda t, direct: t.alone.p99_ms - direct.alone.p99_ms, 3),
        "Requests a second": (lambda t, _: t.loaded.per_second, 0),
        "its core in use, %": (lambda t, _: t.loaded.busy * 100, 0),
        "Events a second, flood": (lambda t, _: t.flood.per_second, 0),
        "its core in use, flood, %": (lambda t, _: t.flood.busy * 100, 0),
        "Events a second, paced": (lambda t, _: t.paced.per_second, 0),
        "CPU for each paced event, µs": (lambda t, _: t.paced.cpu_microseconds, 1),
        "Memory, MB": (lambda t, _: t.megabytes, 0),
    }
    results.head(None, ["", *turns])
    for title, (figure, digits) in rows.items():
        cells = ([figure(*pair) for pair in pairs(name, "direct")] for name in turns)
        results.row([title, *(spread(values, digits) for values in cells)])

    return load.judge(_against_other(turns, ratios)) if OTHER in turns else 0


def _against_other(turns: dict[str, list[Turn]], short: Ratios) -> dict[str, bool]:
    costs: dict[str, Callable[[Turn], float]] = {
        "CPU for each request": lambda t: t.loaded.cpu_microseconds,
        "CPU for each paced event": lambda t: t.paced.cpu_microseconds,
    }
    rounds = list(zip(turns["spectre"], turns[OTHER], strict=True))
    targets = {}
    for what, ratios in short.items():
        low, middle, high = quantiles(ratios)
        said = f"{what}, over the other's: {middle:.2f} (quartiles {low:.2f} and {high:.2f})"
        targets[said] = middle <= 1 + NOISE
    for what, cost in costs.items():
        ratios = [cost(ours) / cost(other) for ours, other in rounds]
        targets[f"{what}, over the other's: {spread(ratios, 2)}"] = median(ratios) <= 1 + NOISE
    return targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, help="default: 5, and 12 with --against")
    parser.add_argument("--seconds", type=int, help="of each measurement; default: 2, and 1")
    parser.add_argument("--skip", nargs="+", default=[], choices=list(PROXIES)[1:])
    args = parser.parse_args()
    if args.against:
        starts: dict[str, Start] = {
            "spectre": PROXIES["spectre"],
            OTHER: lambda at, backend, core: servers.Gateway(at, [backend], core, args.against),
        }
        return report(*measure(starts, args.rounds or 12, args.seconds or 1))
    starts = {name: start for name, start in PROXIES.items() if name not in args.skip}
    return report(*measure(starts, args.rounds or 5, args.seconds or 2))


if __name__ == "__main__":
    sys.exit(main())
