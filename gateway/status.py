"""/spectre/status: one worker's view, and the sum of several."""

import asyncio
import json
from pathlib import Path
from typing import Any

Status = dict[str, Any]

_PEER_SECONDS = 2.0


class Peers:
    """The workers of one gateway. Each tells its status on a Unix socket in a private folder."""

    def __init__(self, folder: Path, index: int, count: int) -> None:
        self.own_socket = folder / f"{index}.sock"
        self._others = [folder / f"{other}.sock" for other in range(count) if other != index]

    async def statuses(self) -> list[Status]:
        """Of those that answer: one may be restarting."""
        return [status for status in await asyncio.gather(*map(_ask, self._others)) if status]


async def _ask(path: Path) -> Status | None:
    try:
        async with asyncio.timeout(_PEER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            try:
                status: Status = json.loads(await reader.read())
                return status
            finally:
                writer.close()
    except (OSError, ValueError):
        return None


def add(total: Status, other: Status) -> None:
    """Counts are summed and a worker's trouble shows. Estimates stay those of one worker."""
    for key in ("workers", "in_flight", "buffered_bytes"):
        total[key] += other[key]
    total["config"]["error"] = total["config"]["error"] or other["config"]["error"]
    for name, model in total["models"].items():
        theirs = {r["url"]: r for r in other["models"].get(name, {}).get("replicas", ())}
        for replica in model["replicas"]:
            if twin := theirs.get(replica["url"]):
                _add_replica(replica, twin)


def _add_replica(total: Status, other: Status) -> None:
    total["in_flight"] += other["in_flight"]
    total["requests"] += other["requests"]
    total["healthy"] = total["healthy"] and other["healthy"]
    total["problem"] = total["problem"] or other["problem"]
    if (ours := total["speculation"]) and (theirs := other["speculation"]):
        total["speculation"] = max(ours, theirs, key=lambda each: each["sequences"]) | {
            "sequences": ours["sequences"] + theirs["sequences"],
            "linked": ours["linked"] and theirs["linked"],
            "drafting": ours["drafting"] and theirs["drafting"],
            "problem": ours["problem"] or theirs["problem"],
        }
