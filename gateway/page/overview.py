"""All that the page shows, from the workers' status and history. Its shape is not a promise."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from spectre.gateway.config.schema import Config, Model
from spectre.gateway.page import Status, advice, figures
from spectre.gateway.page.explain import explain, faults
from spectre.gateway.page.history import (
    SLOT_SECONDS,
    SLOTS,
    History,
    model_key,
    pair_key,
    tail_key,
    total,
)
from spectre.gateway.runtime.link_metrics import Counts, no_counts
from spectre.gateway.speculation.sequence import LOCAL, LOOKUP

MINUTE = 60 // SLOT_SECONDS + 1  # slots, the last of which has only begun
_SHOWN = ("name", "url", "engine", "plugin", "path", "load", "lend", "problem")

Slots = list[dict[str, float]]


async def overview(config: Config, status: Status, history: History, now: int) -> Status:
    """The page's data. It yields after each target and tail, so that it makes no draft late."""

    def slots(key: str) -> Slots:
        return history.slots(key, now)

    models = status["models"]
    tails = await _tails(config, models, slots)
    minutes = defaultdict(no_counts, {url: total(slots(tail_key(url))[-MINUTE:]) for url in tails})
    targets = {}
    for name, model in models.items():
        if config.models[name].is_target:
            targets[name] = _target(name, config.models[name], model, slots, minutes)
            await asyncio.sleep(0)
    lent = {drafter for model in models.values() for drafter in model["drafters"]}
    return {
        **{key: status[key] for key in ("version", "workers", "in_flight")},
        "slot_seconds": SLOT_SECONDS,
        "minutes": SLOTS * SLOT_SECONDS // 60,
        "warnings": [*_warnings(status)],
        "targets": [*targets.values()],
        "tails": [*tails.values()],
        "others": [
            {
                "name": name,
                "replicas": len(model["replicas"]),
                "healthy": sum(replica["healthy"] for replica in model["replicas"]),
                **({"faults": found} if (found := [*faults(model["replicas"])]) else {}),
            }
            for name, model in models.items()
            if name not in targets and name not in lent
        ],
    }


def _warnings(status: Status) -> Iterator[str]:
    if problem := status["problem"]:
        yield f"Not ready: {problem}."
    down = [
        f"No engine of {name} is healthy. " + "; ".join(faults(model["replicas"]))
        for name, model in status["models"].items()
        if not any(replica["healthy"] for replica in model["replicas"])
    ]
    if down:
        yield "\n".join(down)
    if error := status["config"]["error"]:
        yield f"The config file was refused, and the one before it still applies: {error}"
    for host, why in status["unresolved"].items():
        yield f"The host {host} cannot be resolved: {why}"


def _each(figure: Callable[[Counts], object], slots: Slots, span: int = 1) -> list[object]:
    """For each slot, the figure over the `span` slots that end with it."""
    spans = (slots[max(0, end - span) : end] for end in range(1, len(slots) + 1))
    return [figure(total(each)) if any(each) else None for each in spans]


def _target(
    name: str,
    config: Model,
    model: Status,
    slots: Callable[[str], Slots],
    tails: Mapping[str, Counts],
) -> Status:
    own = slots(model_key(name))
    whole = total(own)
    engines = [each for replica in model["replicas"] for each in _engines(replica)]
    return {
        "name": name,
        **explain(config, model | {"replicas": engines}, total(own[-MINUTE:]), tails)._asdict(),
        "measured": figures.measured(whole),
        "estimated": figures.estimated(whole),
        "local_drafter": figures.has_local_drafter(whole),
        "plain_streams": round(whole["plain_streams"]),
        "acceptance": figures.acceptance(whole),
        "tokens_a_step": figures.tokens_a_step(whole),
        "mode": figures.mode(total(own[-2:])),
        "mode_setting": config.mode,
        "series": {
            "measured": _each(figures.measured, own, MINUTE),
            "estimated": _each(figures.estimated, own),
            "acceptance": _each(figures.acceptance, own),
            "mode": _each(figures.mode, own),
        },
        "without_drafts": advice.rows(
            advice.without_drafts(model["replicas"]), advice.WITHOUT_DRAFTS
        ),
        "skipped": advice.rows(model["shadow_skipped"] or {}, advice.SKIPPED),
        "sources": [
            source
            for replica in engines
            if replica["speculation"]
            for source in _sources(name, config, replica, slots)
        ],
        "shadow": [
            {key: value for key, value in candidate.items() if key != "profile"}
            for candidate in model["shadow"] or ()
        ],
    }


def _engines(replica: Status) -> Iterator[Status]:
    """The replica or, for a router, the engines behind it, and itself if the fault is its own."""
    speculation = replica["speculation"]
    if not (replica["healthy"] and speculation and (engines := speculation.get("engines"))):
        yield replica
        return
    for engine in engines:
        yield replica | {"url": engine["url"], "speculation": engine}
    if speculation["problem"] and not any(engine["problem"] for engine in engines):
        yield replica | {"speculation": speculation | {"drafters": []}}


def _sources(
    model: str, config: Model, replica: Status, slots: Callable[[str], Slots]
) -> Iterator[Status]:
    sources = [{key: each[key] for key in _SHOWN} for each in replica["speculation"]["drafters"]]
    if config.lookup != "off" and config.mode == "auto":
        sources.append(dict.fromkeys(_SHOWN) | {"name": LOOKUP})
    if any(slots(pair_key(model, replica["url"], LOCAL))):
        sources.append(dict.fromkeys(_SHOWN) | {"name": LOCAL})
    for source in sources:
        own = slots(pair_key(model, replica["url"], source["url"] or source["name"]))
        whole = total(own)
        yield source | {
            "replica": replica["url"],
            "linked": replica["speculation"]["linked"],
            "active": any(slot.get("offered") for slot in own[-2:]),
            "accepted": round(whole["accepted"]),
            "acceptance": figures.acceptance(whole),
        }


async def _tails(
    config: Config, models: Status, slots: Callable[[str], Slots]
) -> dict[str, Status]:
    tails: dict[str, Status] = {}
    for name, model in models.items():
        links = filter(None, (replica["speculation"] for replica in model["replicas"]))
        for each in [*(d for link in links for d in link["drafters"]), *(model["shadow"] or ())]:
            if (settings := config.models.get(each["name"])) is None:
                continue  # the status is that of a worker which has yet to reload
            url = each["url"]
            if url not in tails:
                tails[url] = _tail(each, settings, slots(tail_key(url)))
                await asyncio.sleep(0)
            tail = tails[url]
            tail["budget"] = min(tail["budget"], settings.max_slowdown)
            tail["problem"] = tail["problem"] and each["problem"]  # only if it serves no target
            if name not in tail["targets"]:
                tail["targets"].append(name)
    return tails


def _tail(drafter: Status, settings: Model, slots: Slots) -> Status:
    return {key: drafter.get(key) for key in ("name", "url", "load", "problem", "hazards")} | {
        "targets": [],
        "lend": settings.lend,
        "budget": settings.max_slowdown,
        "slowdown": figures.slowdown(total(slots)),
        "series": _each(figures.slowdown, slots),
    }
