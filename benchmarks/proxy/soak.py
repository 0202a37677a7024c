"""A long run with disconnects, slow readers, reloads, and backends that die and come back."""

import argparse
import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

import uvloop

from benchmarks.harness import results
from benchmarks.proxy import servers
from benchmarks.proxy.backend import MODEL
from benchmarks.proxy.users import User, crowd

HABITS = {User.asks: 8, User.streams: 48, User.reads_slowly: 2, User.leaves: 24}
REST_SECONDS = 0.02


class Soak(NamedTuple):
    outcomes: Counter[str]
    restarts: int
    megabytes: list[float]  # each second
    left_over: dict[str, int]
    errors: list[str]  # in the gateway's log


async def measure(seconds: float, period: float, awaited: Set[str] = frozenset()) -> Soak:
    """It runs for longer, by up to a minute, until it has seen each `awaited` outcome."""
    with servers.workspace() as (folder, stack):
        backends = [stack.enter_context(servers.backend(folder)).wait() for _ in range(3)]
        gateway = stack.enter_context(servers.Gateway(folder, backends)).wait()
        [process] = gateway.family()
        descriptors, restarts, megabytes = process.num_fds(), 0, []

        async def disturb() -> None:
            nonlocal restarts
            for victim in itertools.cycle(backends):
                await asyncio.sleep(period / 2)
                victim.kill()
                victim.start()
                restarts += 1
                await asyncio.sleep(period / 2)
                gateway.configure(backends[: 2 + restarts % 2], speculate=restarts % 5 / 4)

        async with crowd(gateway, dict(HABITS), REST_SECONDS) as outcomes:
            disturbing, end = asyncio.create_task(disturb()), time.monotonic() + seconds
            while time.monotonic() < end + (0 if awaited <= outcomes.keys() else 60):
                await asyncio.sleep(1)
                megabytes.append(gateway.megabytes())
            disturbing.cancel()

        for _ in range(100):  # idle connections to the backends stay for a few seconds
            await asyncio.sleep(0.2)
            status = gateway.status()
            replicas = status["models"][MODEL]["replicas"]
            left_over = {
                "requests in flight": status["in_flight"] + sum(r["in_flight"] for r in replicas),
                "bytes buffered": status["buffered_bytes"],
                "streams in the backends": sum(b.wait().fetch("/streams") for b in backends),
                "extra file descriptors": max(0, process.num_fds() - descriptors),
            }
            if not any(left_over.values()):
                break
        errors = [line for line in gateway.log.read_text().splitlines() if '"error"' in line]
        return Soak(outcomes, restarts, megabytes, left_over, errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--period", type=float, default=10, help="seconds between restarts")
    args = parser.parse_args()
    soak = uvloop.run(measure(args.seconds, args.period))
    size = len(soak.megabytes) // 4
    quarters = [soak.megabytes[n * size : (n + 1) * size] for n in range(4)]
    results.head(None, ["Quarter", *"1234"])
    results.row(["Memory, MB", *(results.spread(quarter, 1) for quarter in quarters)])
    print(f"\n{soak.outcomes.total():,} requests, {soak.restarts} restarts: {dict(soak.outcomes)}")
    print(f"Left over: {soak.left_over}. Errors in the log: {soak.errors[:3]}")


if __name__ == "__main__":
    main()
