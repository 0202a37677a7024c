"""Reloads under load. Each one takes a replica away and brings another, with requests on both."""

import argparse
import asyncio
import signal
import time
from collections import Counter

import uvloop

from benchmarks.harness import results
from benchmarks.proxy import servers
from benchmarks.proxy.backend import MODEL
from benchmarks.proxy.users import WHOLE, User, crowd


async def measure(count: int, by_signal: bool) -> tuple[Counter[str], list[float]]:
    """How the requests went, and the seconds that each change took to apply."""
    with servers.workspace() as (folder, stack):
        backends = [stack.enter_context(servers.backend(folder)).wait() for _ in range(3)]
        gateway = stack.enter_context(servers.Gateway(folder, backends)).wait()

        def replicas() -> list[str]:
            return [each["url"] for each in gateway.status()["models"][MODEL]["replicas"]]

        delays = []
        async with crowd(gateway, {User.asks: 8, User.streams: 64}) as outcomes:
            for number in range(count):
                chosen = [backends[number % 3], backends[(number + 1) % 3]]
                gateway.configure(chosen, speculate=number % 5 / 4)
                start = time.monotonic()
                if by_signal:
                    gateway.process.send_signal(signal.SIGHUP)
                async with asyncio.timeout(30):
                    while await asyncio.to_thread(replicas) != [each.url for each in chosen]:
                        await asyncio.sleep(0.01)
                delays.append(time.monotonic() - start)
        return outcomes, delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reloads", type=int, default=100, help="of each kind")
    count = parser.parse_args().reloads
    results.head(None, ["", "Reloads", "Requests", "Lost", "Seconds to apply"])
    for name, by_signal in (("file change", False), ("SIGHUP", True)):
        outcomes, delays = uvloop.run(measure(count, by_signal))
        lost = outcomes.total() - outcomes[WHOLE]
        results.row([name, count, f"{outcomes.total():,}", lost, results.spread(delays, 2)])


if __name__ == "__main__":
    main()
