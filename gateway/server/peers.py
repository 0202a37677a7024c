"""/spectre/status: one worker's view, and the sum of several."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from spectre.gateway.page import Status

_PEER_SECONDS = 2.0
_LOADS = ("idle", "busy", "saturated")


class View(msgspec.Struct):
    """One worker's status and, if asked for, its history."""

    status: Status
    history: dict[str, dict[int, dict[str, float]]] = {}


class Peers:
    """The workers of one gateway. Each tells its view on a Unix socket in a private folder."""

    def __init__(self, folder: Path, index: int, count: int) -> None:
        self._own = folder / f"{index}.sock"
        self._others = [folder / f"{other}.sock" for other in range(count) if other != index]

    async def serve(self, view: Callable[[bool], View]) -> asyncio.Server:
        async def tell(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError):
                writer.write(msgspec.json.encode(view(await reader.read(1) == b"1")))

        return await asyncio.start_unix_server(tell, self._own)

    async def views(self, with_history: bool) -> list[View]:
        """The other workers' views, of those that answer: one may be restarting."""
        views = await asyncio.gather(*(_ask(path, with_history) for path in self._others))
        return [view for view in views if view]


async def _ask(path: Path, with_history: bool) -> View | None:
    try:
        async with asyncio.timeout(_PEER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with contextlib.closing(writer):
                writer.write(b"%d" % with_history)
                return msgspec.json.decode(await reader.read(), type=View)
    except (OSError, msgspec.DecodeError):
        return None


def add(total: Status, other: Status) -> None:
    """Counts are summed and a worker's trouble shows. Estimates stay those of one worker."""
    for key in ("workers", "in_flight", "buffered_bytes"):
        total[key] += other[key]
    total["config"]["error"] = total["config"]["error"] or other["config"]["error"]
    for name, model in total["models"].items():
        if theirs := other["models"].get(name):
            _add_each(model["replicas"], theirs["replicas"], _add_replica)
            _add_each(model["shadow"] or [], theirs["shadow"] or [], _add_candidate)
            if skipped := theirs.get("shadow_skipped"):
                model["shadow_skipped"] = _sum(model["shadow_skipped"] or {}, skipped)


def _sum(ours: dict[str, int], theirs: dict[str, int]) -> dict[str, int]:
    return dict(Counter(ours) + Counter(theirs))


def _add_each(
    totals: list[Status], others: list[Status], add_one: Callable[[Status, Status], None]
) -> None:
    by_key = {(other.get("name"), other["url"]): other for other in others}
    for total in totals:
        if match := by_key.get((total.get("name"), total["url"])):
            add_one(total, match)
            total["problem"] = total["problem"] or match["problem"]


def _add_replica(total: Status, other: Status) -> None:
    total["in_flight"] += other["in_flight"]
    total["requests"] += other["requests"]
    total["healthy"] = total["healthy"] and other["healthy"]
    if (ours := total["speculation"]) and (theirs := other["speculation"]):
        _add_speculation(ours, theirs)


def _add_speculation(total: Status, other: Status) -> None:
    ours, theirs = (other, total) if other["sequences"] > total["sequences"] else (total, other)
    _add_each(ours["drafters"], theirs["drafters"], _add_drafter)
    _add_each(ours.get("engines") or [], theirs.get("engines") or [], _add_speculation)
    total |= ours | {
        "sequences": ours["sequences"] + theirs["sequences"],
        "without_drafts": _sum(ours["without_drafts"], theirs["without_drafts"]),
        "linked": ours["linked"] and theirs["linked"],
        "drafting": ours["drafting"] and theirs["drafting"],
        "problem": ours["problem"] or theirs["problem"],
    }


def _add_drafter(total: Status, other: Status) -> None:
    total["load"] = max(total["load"], other["load"], key=_LOADS.index)
    # Not their sum: each worker may see the others' requests in the engine's load.
    total["native_requests"] = max(total["native_requests"], other["native_requests"])
    total["profile"] = total["profile"] or other["profile"]


def _add_candidate(total: Status, other: Status) -> None:
    """Each worker's figures weigh as much as the tokens that it replayed."""
    both = sorted((total, other), key=lambda each: -each["tokens"])
    for key in ("acceptance", "predicted_speed_up"):
        known = [each for each in both if each[key] is not None and each["tokens"]]
        if tokens := sum(each["tokens"] for each in known):
            total[key] = round(sum(each[key] * each["tokens"] for each in known) / tokens, 3)
    for key in ("profile", "streams", "groups", "local_acceptance_length", "local_basis"):
        total[key] = both[0][key] or both[1][key]
    total["answers"] += other["answers"]
    total["tokens"] += other["tokens"]
