"""Whether a model was sped up in the last minute and, in plain words, why not."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from spectre.gateway.config.schema import Model
from spectre.gateway.page import Status, advice, figures
from spectre.gateway.runtime.link_metrics import Counts

GAIN = 1.05  # less than this cannot be told from noise
LOSS = 0.95
LOW_ACCEPTANCE = 0.4
BUSY_SECONDS = 15.0  # of the minute, with native requests
# Reasons for which a sequence has no drafts, however well they would pay.
_KEPT_OUT = (
    *("sequence_limit", "memory_limit", "prompt_too_long", "batch_too_large"),
    *("no_seat", "rejected", "no_guess"),
)


class Finding(NamedTuple):
    state: Literal["good", "quiet", "warning", "fault"]
    headline: str
    reasons: list[str]


def explain(config: Model, model: Status, minute: Counts, tails: Mapping[str, Counts]) -> Finding:
    """`model` is its part of the status. `tails` has each tail's minute, by its URL."""
    replicas = model["replicas"]
    if not any(replica["healthy"] for replica in replicas):
        return Finding("fault", "Not serving", [*faults(replicas)])
    if config.shadow:
        return _in_shadow(config, model)
    if not config.speculate:
        return Finding("quiet", "Paused", ["The config sets speculate to 0."])
    found = [*faults(replicas)]
    drafting = [replica for replica in replicas if _is_drafting(replica)]
    if not drafting:
        if minute["accepted"] and any(replica["speculation"]["linked"] for replica in replicas):
            return Finding("fault", "No tail is drafting for it", found)
        return Finding("fault", "Not sped up: it cannot get drafts", found)
    links = [replica["speculation"] for replica in drafting]
    drafters = [each for link in links for each in link["drafters"] if not each["problem"]]
    if minute["steps"]:
        state, headline, reasons = _when_busy(config, minute, drafters, tails, drafting)
    else:
        state, headline, reasons = _when_idle(config, minute, drafting)
    if len(drafting) < len(replicas):
        state = "warning"
        headline = f"Only {len(drafting)} of {len(replicas)} replicas can get drafts"
    if config.speculate < 1:
        reasons.append(f"Only {config.speculate * 100:g}% of requests get drafts (speculate).")
    return Finding(state, headline, found + reasons)


def _in_shadow(config: Model, model: Status) -> Finding:
    headline, share = "Not sped up: it is in shadow mode", f"{config.shadow * 100:g}%"
    found = [*faults(model["replicas"])]
    if all(candidate["problem"] for candidate in model["shadow"] or ()):
        reason = f"{share} of its answers would be replayed, but no candidate can do so now."
        return Finding("warning", headline, [reason, *found])
    reason = f"{share} of its answers are replayed. No request gets drafts."
    return Finding("quiet", headline, [reason, *found])


def _mostly(replicas: list[Status], *reasons: str) -> bool:
    """Whether most sequences have no drafts for one of these reasons."""
    counts = advice.without_drafts(replicas)
    sequences: int = sum(replica["speculation"]["sequences"] for replica in replicas)
    return 2 * sum(counts[reason] for reason in reasons) > sequences


def _is_drafting(replica: Status) -> bool:
    return bool(replica["healthy"] and replica["speculation"]["drafting"])


def faults(replicas: list[Status]) -> Iterator[str]:
    """A line for each problem, with the replicas that have it."""
    if not replicas:
        yield "None of its host names has an address."
    urls: dict[str, list[str]] = {}
    for replica in replicas:
        speculation = replica["speculation"]
        if not replica["healthy"]:
            problem = f"the engine is not healthy ({replica['problem']})"
        elif speculation and speculation["problem"]:
            problem = speculation["problem"]
        else:
            continue
        urls.setdefault(problem, []).append(replica["url"])
    for problem, (first, *more) in urls.items():
        yield f"{first}{f' and {len(more)} more' if more else ''}: {problem}"


def _when_idle(config: Model, minute: Counts, replicas: list[Status]) -> Finding:
    if any(replica["speculation"]["sequences"] for replica in replicas):
        return Finding("quiet", "Ready", ["Its requests have not begun to decode yet."])
    if minute["plain_answers"]:
        chance = ", or fell outside the share that gets drafts" if config.speculate < 1 else ""
        reason = f"The last minute's requests had the header x-spectre: off{chance}."
        return Finding("quiet", "Not sped up: no request asked for drafts", [reason])
    if minute["drafts_answers"] or any(replica["in_flight"] for replica in replicas):
        reason = "There are requests, but the engine has reported no step of one that gets drafts."
        return Finding("quiet", "Ready, with nothing to draft for", [reason])
    reason = "Everything is linked, but no request came through this gateway in the last minute."
    return Finding("quiet", "Ready, with no traffic", [reason])


def _when_busy(
    config: Model,
    minute: Counts,
    drafters: list[Status],
    tails: Mapping[str, Counts],
    replicas: list[Status],
) -> Finding:
    local = figures.has_local_drafter(minute)
    speeds = {"measured": figures.measured(minute), "estimated": figures.estimated(minute)}
    known = {basis: speed for basis, speed in speeds.items() if speed is not None}
    said = ", ".join(f"{speed:.2f}\u00d7 {basis}" for basis, speed in known.items())
    over = ", over the target's own drafter" if local else ""
    reasons = [f"In the last minute: {said}{over}."] if known else []
    busy = [*_busy_tails(drafters, tails)]
    if known and min(known.values()) >= GAIN:
        return Finding("good", "Sped up", reasons + busy)
    alone = minute["tokens"] - minute["accepted"] if local else minute["steps"]
    if not known and minute["tokens"] >= GAIN * alone:
        reason = (
            "Drafts are being accepted, but there is no step without them to compare with. To"
            " measure the gain, send some requests with x-spectre: off, or set speculate below 1."
        )
        return Finding("quiet", "Drafting, with an unknown gain", [reason, *busy])
    best = max(known.values(), default=1.0)
    verdict = "Not sped up" if best >= LOSS else "Slowed down"
    if best >= GAIN:  # by one figure, and not by the other
        verdict = "Not clearly sped up"
    if best >= LOSS and _mostly(replicas, "local_is_better"):
        reasons.append("A tail is only probed now and then for sequences to which it adds nothing.")
        return Finding("quiet", f"{verdict}: its own drafter does as well", reasons)
    if busy and len(busy) == len({each["url"] for each in drafters}):
        whose = "its tail is busy with its" if len(busy) == 1 else "its tails are busy with their"
        return Finding("warning", f"{verdict}: {whose} own users", reasons + busy)
    if drafters and all(each["lend"] == "drain" for each in drafters):
        reasons.append("With lend: drain, a tail takes no new sequences.")
        return Finding("warning", f"{verdict}: its tails are draining", reasons)
    if _mostly(replicas, *_KEPT_OUT):
        return Finding("warning", f"{verdict}: most sequences get no drafts", reasons + busy)
    reasons += [*busy, *_costs(config, minute, bool(drafters), local)]
    return Finding("warning", f"{verdict}: drafting does not pay", reasons)


def _busy_tails(drafters: list[Status], tails: Mapping[str, Counts]) -> Iterator[str]:
    for url, each in {each["url"]: each for each in drafters}.items():
        if each["load"] == "saturated":
            yield f"{each['name']} at {url} is full of its own requests, so it is left alone."
        elif each["max_slowdown"] < 1 and (
            each["load"] == "busy" or tails[url]["native"] >= BUSY_SECONDS
        ):
            yield (
                f"{each['name']} at {url} has requests of its own, and drafts may slow those by"
                f" only {each['max_slowdown'] * 100:g}% (max_slowdown)."
            )


def _costs(config: Model, minute: Counts, has_tails: bool, local: bool) -> Iterator[str]:
    if not has_tails:
        yield "It has only the lookup, which helps where an answer repeats earlier text."
    elif minute["off"] > minute["steps"] / 2:
        yield (
            f"The gateway turned drafting off for {minute['off'] / minute['steps']:.0%} of steps:"
            f" at a batch of {minute['batch'] / minute['steps']:.0f}, getting and verifying drafts"
            " would cost more time than it saves. It keeps checking."
        )
    elif local:
        yield (
            f"Drafts add at most {minute['accepted'] / minute['steps']:.2f} tokens a step to those"
            " of the target's own drafter, which does not clearly outweigh their time."
        )
    else:
        yield (
            f"A step gives {minute['tokens'] / minute['steps']:.2f} tokens, which does not clearly"
            " outweigh the time of getting and verifying drafts."
        )
    if (kept := figures.acceptance(minute)) is not None and kept < LOW_ACCEPTANCE:
        yield f"The target kept only {kept:.0%} of the gateway's draft tokens that it verified."
    if minute["late"] > minute["offered"]:
        yield "Most draft tokens came after their step: the tail is too slow, or too far away."
    if config.mode != "auto":
        yield f"With mode: {config.mode} it drafts whether or not that pays. Try mode: auto."
