"""Keeps one target replica supplied with drafts: holds its link open, and says what is wrong."""

import asyncio
import logging
from dataclasses import dataclass

import aiohttp

from .draft_metrics import MODES, DraftMetrics
from .driver import Driver
from .endpoint import Endpoint
from .link import LinkError, connect
from .speculation.messages import Mode
from .speculation.planner import Planner
from .tails import Tail, TailWatch

logger = logging.getLogger(__name__)

FIRST_RETRY, LAST_RETRY = 0.1, 2.0  # seconds


@dataclass(frozen=True)
class Target:
    """One replica of a model that has drafters."""

    model: str
    endpoint: Endpoint
    tails: tuple[Tail, ...]
    mode: Mode = "auto"
    paused: bool = False


class Feeder:
    def __init__(
        self, target: Target, gateway: str, session: aiohttp.ClientSession, metrics: DraftMetrics
    ) -> None:
        self.target, self.gateway = target, gateway
        self._session, self._metrics = session, metrics
        self._planner = Planner(target.mode)  # outlives links and reloads
        self._watches: list[TailWatch] = []
        self._driver: Driver | None = None
        self._fingerprint: str | None = None
        self._link_error: LinkError | None = None
        self._strangers: set[Tail] = set()  # tails with another vocabulary
        for gauge in (metrics.links, metrics.sequences):
            gauge.labels(target.model)
        for mode in MODES:
            metrics.mode.labels(target.model, mode)
        self.task = asyncio.create_task(self._run())

    def configure(self, target: Target, watches: list[TailWatch]) -> None:
        self.target, self._watches = target, watches
        self._strangers &= set(target.tails)
        self._planner.set_mode(target.mode)
        self.refresh()

    def refresh(self) -> None:
        """After any change in the config, the link or a tail."""
        if self._driver is None:
            return
        for watch in self._watches:
            if watch.facts and watch.facts.fingerprint == self._fingerprint:
                self._strangers.discard(watch.tail)
            elif watch.facts and watch.tail not in self._strangers:
                self._strangers.add(watch.tail)
                self._warn(f"drafter {watch.tail.name}: {self._tail_problem(watch)}")
        self._driver.use([] if self.target.paused else self._usable())

    def status(self) -> dict[str, object]:
        planner, problem = self._planner, self._problem()
        return {
            "linked": self._driver is not None,
            "drafting": problem is None,
            "problem": problem,
            "mode": planner.plan.mode if problem is None else "off",
            "sequences": self._driver.sequences if self._driver else 0,
            "drafters": [
                {"name": w.tail.name, "url": w.tail.endpoint.url, "problem": self._tail_problem(w)}
                for w in self._watches
            ],
            "estimates": {
                "acceptance": round(planner.usual_acceptance, 3),
                "draft_length": planner.plan.length,
            },
        }

    async def _run(self) -> None:
        delay = FIRST_RETRY
        while True:
            started = asyncio.get_running_loop().time()
            try:
                await self._serve_link()
            except LinkError as error:
                self._metrics.link_failures.labels(self.target.model, error.code).inc()
                if self._link_error is None or self._link_error.code != error.code:
                    self._warn(str(error))
                self._link_error = error
            except Exception:
                logger.exception("the link to %s broke; opening a new one", self.target.model)
            lasted = asyncio.get_running_loop().time() - started
            delay = FIRST_RETRY if lasted > LAST_RETRY else min(2 * delay, LAST_RETRY)
            await asyncio.sleep(delay)

    async def _serve_link(self) -> None:
        model = self.target.model
        async with connect(self._session, self.target.endpoint, self.gateway) as link:
            logger.info("linked to %s at %s", model, self.target.endpoint.url)
            self._fingerprint, self._link_error = link.hello.fingerprint, None
            self._driver = Driver(model, link, self._planner, self._metrics)
            self._metrics.links.labels(model).inc()
            try:
                self.refresh()
                await self._driver.run()
            finally:
                self._metrics.links.labels(model).dec()
                self._driver = None

    def _usable(self) -> list[TailWatch]:
        return [watch for watch in self._watches if self._tail_problem(watch) is None]

    def _tail_problem(self, watch: TailWatch) -> str | None:
        if watch.facts and self._fingerprint not in (None, watch.facts.fingerprint):
            return "its vocabulary is not the target's: use a drafter from the target's family"
        return watch.problem

    def _problem(self) -> str | None:
        if self.target.paused:
            return "speculate is 0"
        if self._driver is None:
            return str(self._link_error or "the link is not open yet")
        if self._usable():
            return None
        problems = (f"drafter {w.tail.name}: {self._tail_problem(w)}" for w in self._watches)
        return "; ".join(problems) or "it has no drafter"

    def _warn(self, problem: str) -> None:
        target = self.target
        logger.warning("no drafts for %s at %s: %s", target.model, target.endpoint.url, problem)
