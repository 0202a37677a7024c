"""Holds the two large engines of the benchmarks until Ctrl-C, in about 14 GiB.

    python -m benchmarks.rig

A benchmark uses a running rig if it finds one on its --port, with the prompts that earlier ones
left in its caches, and else starts its own.
"""

import argparse
import asyncio

from benchmarks.harness import rig


async def hold(_: argparse.Namespace, held: rig.Rig) -> None:
    print(f"Ready: stock at {held.stock.url}, the plugin at {held.plugin.url}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    rig.run(rig.parser(__doc__).parse_args(), hold)
