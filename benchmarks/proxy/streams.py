"""Memory and time for each open stream, at 200 streams and at 2,000, in fresh gateways."""

import argparse
import time
from typing import NamedTuple

import uvloop

from benchmarks.harness import results
from benchmarks.harness.results import spread
from benchmarks.proxy import load, servers

FEW, MANY = 200, 2000
STEP = 0.1  # ten events a second in each stream


class Reading(NamedTuple):
    megabytes: float
    kilobytes_each: float
    opening_microseconds: float
    event_microseconds: float
    events_each: float


TITLES = (
    *("Memory, MB", "Memory for each stream, KB", "CPU to open a stream, µs"),
    *("CPU for each event, µs", "Events a second in each stream"),
)


async def _read(gateway: servers.Gateway, count: int, seconds: float) -> Reading:
    async with load.streams(gateway, 1, STEP):  # pays for whatever the first stream sets up
        idle, cpu = gateway.megabytes(), gateway.cpu_seconds()
    async with load.streams(gateway, count, STEP) as opened:
        cpu, early = gateway.cpu_seconds() - cpu, sum(stream.tokens for stream in opened)
        rate = await load.events(gateway, opened, seconds)
        megabytes = gateway.megabytes()
        if (seen := gateway.status()["in_flight"]) != count:
            raise SystemExit(f"the gateway counts {seen} open requests of {count}")
    each = (megabytes - idle) * 1e3 / count
    opening = (cpu * 1e6 - early * rate.cpu_microseconds) / count
    return Reading(megabytes, each, opening, rate.cpu_microseconds, rate.per_second / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    args = parser.parse_args()
    ours, theirs = servers.take_cores()
    readings: dict[int, list[Reading]] = {FEW: [], MANY: []}
    with servers.workspace() as (folder, stack):
        backend = stack.enter_context(servers.backend(folder, ours)).wait()
        for _ in range(args.rounds):
            for count, found in readings.items():
                with servers.Gateway(folder, [backend], theirs) as gateway:
                    found.append(uvloop.run(_read(gateway.wait(), count, args.seconds)))
                time.sleep(0.2)
    few, many = (list(zip(*readings[count], strict=True)) for count in (FEW, MANY))
    results.head(None, ["", f"{FEW} streams", f"{MANY} streams"])
    for title, *readings_by_count in zip(TITLES, few, many, strict=True):
        results.row([title, *(spread(values, 1) for values in readings_by_count)])


if __name__ == "__main__":
    main()
