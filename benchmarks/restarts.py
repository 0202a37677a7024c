"""Two gateways on one target and one tail, restarted in turn under load.

    python -m benchmarks.restarts

Two clients keep the target busy, and a native user the tail. Each request goes to a gateway that
is ready, and none is tried twice. Every window holds one restart; windows with drafts and with
`x-spectre: off` take turns. It fails if a request is lost, an answer changes, or the native user
loses more than the budget. See docs/benchmarks.md.
"""

import argparse
import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import aiohttp

from benchmarks.harness import results, rig
from benchmarks.harness.plain import PROMPTS, Asker, accepted
from benchmarks.harness.servers import until_async
from benchmarks.harness.sides import TAILS, Gateway, Servers
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench.figures import decode_rate, divide, percentile
from spectre.gateway.tools.bench.native_load import NativeUser
from spectre.gateway.tools.formatting import format_milliseconds, format_number
from spectre.gateway.tools.terminal import ToolError, log

CLIENTS = 2
CHECK_SECONDS = 1.0  # between the balancer's looks at /spectre/ready
LEAD_SECONDS = 2.0  # of load before each SIGTERM
COLUMNS = [
    *("Side", "Restarts", "Requests open at SIGTERM", "Longest drain s", "Target answers"),
    *("Equal", "Native answers", "Lost", "The tail's tokens accepted", "Target tokens/s a stream"),
    *("Native tokens/s", "First token p50 ms", "p99 ms"),
]


class Balancer:
    """Knows only what a load balancer would: its last check, and its own open requests."""

    def __init__(self, session: aiohttp.ClientSession, gateways: list[Gateway]) -> None:
        self.ready = {gateway.endpoint for gateway in gateways}
        self.open = Counter[tuple[Endpoint, str]]()
        self.sent = Counter[tuple[Endpoint, str]]()
        self._session, self._all = session, [gateway.endpoint for gateway in gateways]
        self._turns = Counter[str]()

    async def check(self) -> None:
        while True:
            for server in self._all:
                if await rig.is_ready(self._session, f"{server.url}/spectre/ready", seconds=2):
                    self.ready.add(server)
                else:
                    self.ready.discard(server)
            await asyncio.sleep(CHECK_SECONDS)

    @contextlib.contextmanager
    def choose(self, model: str) -> Iterator[Endpoint]:
        """The one with the fewest requests for that model, and among equals each in turn."""
        self._turns[model] += 1
        order = self._all if self._turns[model] % 2 else self._all[::-1]
        if not (ready := [server for server in order if server in self.ready]):
            raise stream.AnswerError("no gateway is ready")
        key = min(ready, key=lambda server: self.open[server, model]), model
        self.open[key] += 1
        self.sent[key] += 1
        try:
            yield key[0]
        finally:
            self.open[key] -= 1


@dataclass
class BalancedUser(NativeUser):
    balancer: Balancer = field(kw_only=True)

    async def _ask(self, session: aiohttp.ClientSession, server: Endpoint) -> stream.Answer:
        with self.balancer.choose(self.model) as chosen:
            return await super()._ask(session, chosen)


@dataclass
class LoadWindow:
    drafts: bool
    open_at_signal: int = 0
    drain_seconds: float = 0.0
    accepted: float = 0.0  # without those of the drain: a gateway takes its counters with it
    equal: int = 0
    answers: list[stream.Answer] = field(default_factory=list)
    natives: list[stream.Answer] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@dataclass
class Site:
    held: rig.Rig
    gateways: list[Gateway]
    asker: Asker
    user: BalancedUser
    load: float

    async def window(self, gateway: Gateway, seed: str, *, drafts: bool) -> LoadWindow:
        window, over, prompts = LoadWindow(drafts), asyncio.Event(), itertools.cycle(PROMPTS)

        async def client() -> None:
            while not over.is_set():
                prompt = next(prompts)
                try:
                    with self.user.balancer.choose("target") as server:
                        answer = await self.asker.ask(server, prompt, drafts=drafts)
                except stream.AnswerError as error:
                    window.errors.append(str(error))
                    await asyncio.sleep(CHECK_SECONDS)
                else:
                    window.answers.append(answer)
                    window.equal += self.asker.is_plain(prompt, answer)

        async def restart() -> None:
            await asyncio.sleep(LEAD_SECONDS)
            await self._restart(gateway, window)
            over.set()

        before = await self._accepted()
        async with self.user.at_work(self.held.session, self.user.server, self.load, seed) as own:
            await asyncio.gather(restart(), *(client() for _ in range(CLIENTS)))
        window.accepted += await self._accepted() - before
        window.natives = own.answers
        window.errors += own.errors
        return window

    async def _accepted(self) -> float:
        return sum([accepted(await gateway.counters()) for gateway in self.gateways])

    async def _restart(self, gateway: Gateway, window: LoadWindow) -> None:
        """Until the new process has been given a request for the target."""
        balancer, server = self.user.balancer, gateway.server
        key = gateway.endpoint, "target"
        window.accepted += accepted(await gateway.counters())
        window.open_at_signal = balancer.open[key] + balancer.open[gateway.endpoint, "drafter"]
        began = time.monotonic()
        server.descendants()[0].terminate()
        await until_async(server.exited, seconds=None, interval=0.1)
        window.drain_seconds = time.monotonic() - began
        sent = balancer.sent[key]
        gateway.stop()
        server.start()
        while balancer.sent[key] == sent:
            if server.exited():
                raise server.failure()
            await asyncio.sleep(0.1)


def kept(windows: list[LoadWindow]) -> float:
    """The native user's decode rate with drafts, over that without."""
    on, off = ([a for s in windows if s.drafts is d for a in s.natives] for d in (True, False))
    return divide(decode_rate(on) or 0, decode_rate(off) or 0) or 0.0


def show(name: str, windows: list[LoadWindow]) -> None:
    answers = [answer for window in windows for answer in window.answers]
    natives = [answer for window in windows for answer in window.natives]
    firsts = sorted(answer.first_token_seconds for answer in natives)
    results.row(
        [
            name,
            len(windows),
            sum(window.open_at_signal for window in windows),
            format_number(max(window.drain_seconds for window in windows), 1),
            len(answers),
            sum(window.equal for window in windows),
            len(natives),
            sum(len(window.errors) for window in windows),
            format_number(sum(window.accepted for window in windows), 0),
            format_number(decode_rate(answers)),
            format_number(decode_rate(natives), 1),
            *(format_milliseconds(percentile(firsts, p) if firsts else None) for p in (0.5, 0.99)),
        ]
    )


def judge(windows: list[LoadWindow], budget: float) -> None:
    results.head("Two gateways, restarted in turn", COLUMNS)
    for name, drafts in (("x-spectre: off", False), ("drafts", True)):
        show(name, [window for window in windows if window.drafts is drafts])
    pairs = sorted(kept(windows[at : at + 2]) for at in range(0, len(windows), 2))
    print(
        f"\nThe native user keeps {kept(windows):.1%} of their decode rate ({pairs[0]:.1%} to"
        f" {pairs[-1]:.1%} in {len(pairs)} pairs of windows). The budget is {budget:.0%}."
    )
    faults = sorted({f"a request was lost ({e})" for window in windows for e in window.errors})
    if any(window.equal < len(window.answers) for window in windows):
        faults.append("an answer changed")
    if kept(windows) < 1 - budget:
        faults.append("the native user lost more than the budget")
    if not any(window.accepted for window in windows):
        faults.append("the tail drafted nothing that counted, so its budget was not tested")
    if faults:
        raise ToolError("; ".join(faults))


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    with Servers(held, args.set) as servers:
        (tail,) = await servers.tails(TAILS[args.tail])
        terms = {"max_slowdown": f"{args.budget:g}%"}
        gateways = [await servers.gateway(tail, drafter=terms) for _ in range(2)]
        asker, balancer = Asker(held.session, args.max_tokens), Balancer(held.session, gateways)
        await asyncio.gather(*(asker.ask(held.plugin, p, drafts=False) for p in PROMPTS))
        user = BalancedUser("drafter", tail.endpoint, balancer=balancer)
        await user.calibrate(held.session)
        site, windows = Site(held, gateways, asker, user, args.load / 100), []
        checks, ends = asyncio.create_task(balancer.check()), time.monotonic() + args.seconds
        try:
            for pair in itertools.count():
                for gateway, drafts in zip(gateways, (pair % 2 == 0, pair % 2 == 1), strict=True):
                    windows.append(await site.window(gateway, str(pair), drafts=drafts))
                log(f"After {len(windows)} restarts the native user keeps {kept(windows):.1%}")
                results.save(args.json, f"restarts-{args.tail}", windows)
                if time.monotonic() > ends:
                    break
        finally:
            checks.cancel()
    judge(windows, args.budget / 100)


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=24, prompts=False)
    add = parser.add_argument
    add("--tail", choices=[name for name in TAILS if name != "gpt2"], default="llama.cpp")
    add("--seconds", type=float, default=200, help="after which no pair of windows starts")
    add("--load", type=float, default=50, metavar="PERCENT", help="the native user's (default: 50)")
    add("--budget", type=float, default=10, metavar="PERCENT", help="the tail's max_slowdown")
    args = parser.parse_args()
    if not 0 < args.load <= 100:
        parser.error("--load takes a percentage over 0, up to 100")
    rig.run(args, measure)


if __name__ == "__main__":
    main()
