"""Feeds logged answers to the same shadow that a gateway runs on live ones."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from spectre.gateway.config.schema import Config
from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.failures.causes import describe
from spectre.gateway.proxy.replica import endpoint_of
from spectre.gateway.proxy.resolve import resolve
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.runtime.tail_replica import NOT_PROBED, Tail
from spectre.gateway.runtime.target_replica import Target
from spectre.gateway.shadow.forecast import Profiles
from spectre.gateway.shadow.limits import Skip
from spectre.gateway.shadow.measures import ReplayStats, TargetTimes
from spectre.gateway.shadow.model import FAILED_TAIL_SECONDS, MAX_QUEUED, Candidate, ShadowedModel
from spectre.gateway.shadow.tokens import TokenizerSource
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.tools.shadow.answer_log import Entry
from spectre.gateway.tools.terminal import ToolError
from spectre.gateway.vocabulary.loader import LOADING

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Result:
    target: str
    tail: str
    stats: ReplayStats
    profiles: Profiles
    local: LocalSpeculation | None  # the target's own drafter
    problem: str | None


async def replay(
    config: Config,
    name: str,
    entries: Sequence[tuple[int, Entry]],
    step_ms: Mapping[int, float] | None,
    skipped: Callable[[int, Skip], None],
    report: Callable[[Result], None],
) -> None:
    """Reports on each drafter, also when it is cancelled."""
    model = config.models[name]
    endpoints = tuple(endpoint_of(model, url, url.address.host) for url in model.urls)
    tails = tuple([await _tail(config, drafter) for drafter in model.drafters])
    settings = Settings(lookup=model.lookup != "off")
    target = Target(name, endpoints[0], tails, settings, model.compression, shadow=True)
    source = TokenizerSource(
        name, () if model.tokenizer else endpoints, model.engine, model.tokenizer
    )
    logging.getLogger("spectre").addHandler(logging.NullHandler())  # the results name each fault
    manager = SpeculationManager(None)
    manager.configure([target])
    shadow = ShadowedModel(target, source, manager, TargetTimes(step_ms))
    manager.tail_changed = lambda _: shadow.refresh()
    try:
        await _feed(shadow, entries, skipped)
    finally:
        for each in shadow.candidates.values():
            stats, problem = each.replay.stats, shadow.problem(each)
            if shadow.skipped["interrupted"] and not stats.total.answers:
                problem = problem or "it failed or refused the draft calls"
            local = shadow.tokens.local_speculation
            report(Result(name, each.replica.name, stats, shadow.profiles(each), local, problem))
        for reason in shadow.skipped.elements():
            skipped(0, Skip(reason))
        shadow.close()
        await manager.close()


async def _tail(config: Config, name: str) -> Tail:
    """Its first replica: the others would guess the same."""
    model = config.models[name]
    url = model.urls[0]
    try:
        host = (await resolve(url.address.host))[0]
    except OSError as error:
        raise ToolError(f"cannot resolve {url.address.host}: {describe(error)}") from None
    return Tail.of(name, model, endpoint_of(model, url, host))


async def _feed(
    shadow: ShadowedModel,
    entries: Sequence[tuple[int, Entry]],
    skipped: Callable[[int, Skip], None],
) -> None:
    candidates = list(shadow.candidates.values())

    def is_starting(candidate: Candidate) -> bool:
        return (shadow.problem(candidate) or "").endswith((LOADING, NOT_PROBED))

    async def wait_while(condition: Callable[[], object]) -> None:
        while condition():
            bar.update(max(each.replay.stats.total.answers for each in candidates) - bar.n)
            await asyncio.sleep(POLL_SECONDS)

    async def has_drafter(patience: float) -> bool:
        deadline = time.monotonic() + patience
        await wait_while(
            lambda: all(map(shadow.problem, candidates)) and time.monotonic() < deadline
        )
        shadow.refresh()
        return bool(shadow.backlog)

    with tqdm(total=len(entries), unit="answer", disable=None, leave=False) as bar:
        await wait_while(lambda: any(map(is_starting, candidates)))
        for done, (number, entry) in enumerate(entries):
            await wait_while(lambda: max(shadow.backlog, default=0) >= MAX_QUEUED)
            if not await has_drafter(FAILED_TAIL_SECONDS if done else 0):
                return
            try:
                await shadow.add(entry.prompt, entry.answer)
            except Skip as skip:
                skipped(number, skip)
        await wait_while(lambda: shadow.pending)
