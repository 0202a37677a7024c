"""Carries IP packets between pairs of TUN devices, late or not at all. Not every kernel has netem.

The arguments are the devices' descriptors, two for each wire. Each line on stdin is
`[delay in seconds, [loss of each wire]]`. It ends when stdin does.
"""

import json
import os
import random
import select
import sys
import time
from collections import deque

MAX_PACKETS = 10_000  # on their way; more are dropped, as a router would


def relay(ends: list[int]) -> None:
    delay, losses, chance = 0.0, [0.0] * (len(ends) // 2), random.Random(0)
    flying: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, flying[0][0] - time.monotonic()) if flying else None
        for source in select.select([0, *ends], [], [], wait)[0]:
            data = os.read(source, 1 << 16)
            if source == 0:
                if not data:
                    return
                delay, losses = json.loads(data.splitlines()[-1])
            elif chance.random() >= losses[ends.index(source) // 2] and len(flying) < MAX_PACKETS:
                flying.append((time.monotonic() + delay, ends[ends.index(source) ^ 1], data))
        while flying and flying[0][0] <= time.monotonic():
            os.write(*flying.popleft()[1:])


if __name__ == "__main__":
    os.setsid()  # Ctrl-C is the benchmark's, which still needs its wires to stop its servers
    relay([int(word) for word in sys.argv[1:]])
