"""The gateway, the target and a llama.cpp tail in three network namespaces. Needs root.

    python -m benchmarks.network [delays] [partitions]

delays: the speed-up over `x-spectre: off` on the same path, which takes turns with it by prompt.
partitions: one wire is cut in mid-answer; how soon after it heals the tail's drafts count again.
It fails if an answer is lost or changed, or a recovery takes over 5 s. See docs/benchmarks.md.
"""

import argparse
import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import results, rig
from benchmarks.harness.hosts import ADDRESSES, WIRES, Hosts
from benchmarks.harness.plain import PROMPTS, Asker, accepted, labelled
from benchmarks.harness.sides import TAILS, Gateway, Tail
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench.counters import Counters
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.demo import machine
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.demo.servers import Server, serve_command, stop_all
from spectre.gateway.tools.formatting import format_number
from spectre.gateway.tools.terminal import ToolError, log

PARTS = ("delays", "partitions")
GOAL_SECONDS, GIVE_UP_SECONDS = 5.0, 20.0
POLL_SECONDS = 0.15
HEALTHY_STEPS = 3
PARTITION_COLUMNS = [
    *("Cut off", "For s", "A draft call succeeds after s", "Drafting again after s"),
    *("Healthy after s", "The open answer's longest pause s", "Lost", "Equal"),
]


class FarLaunch(Launch):
    """A tail that listens on its host's address."""

    def url(self, role: str) -> str:
        url = super().url(role)
        return url.replace(machine.HOST, ADDRESSES["tail"]) if role == "drafter" else url

    def command(self, role: str) -> list[str]:
        return [ADDRESSES["tail"] if w == machine.HOST else w for w in super().command(role)]


@dataclass(frozen=True)
class Site:
    hosts: Hosts
    gateway: Gateway
    asker: Asker


@dataclass
class Partition:
    host: str
    seconds: float
    call_seconds: float | None = None  # after it healed; None: not within GIVE_UP_SECONDS
    drafting_seconds: float | None = None
    healthy_seconds: float | None = None
    pause_seconds: float | None = None
    answers: int = 0
    equal: int = 0
    lost: int = 0

    @property
    def recovered(self) -> bool:
        times = self.drafting_seconds, self.healthy_seconds
        return all(seconds is not None and seconds <= GOAL_SECONDS for seconds in times)


@contextlib.asynccontextmanager
async def deploy(args: argparse.Namespace, held: rig.Rig) -> AsyncIterator[Site]:
    cores, port = (held.state.target_cores, held.state.other_cores), held.port + 1
    drafter, gpu = {"drafter": TAILS["llama.cpp"].fetch()}, machine.free_gpu_memory()
    launch = FarLaunch(drafter, None, "auto", held.port, *cores, gpu, "llama.cpp")
    logs = Path(tempfile.mkdtemp(prefix="spectre-benchmark-"))
    log(f"The logs of the tail and the gateway are in {logs}")
    config = launch.gateway_config()
    config["models"]["target"] |= {"urls": [f"http://{ADDRESSES['target']}:{port}"]}
    config["models"]["target"] |= dict(args.set)
    command = serve_command(logs / "gateway.yaml", config)
    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack)
        async with hosts.forward("target", port), hosts.client() as session:
            with hosts.inside("tail"):
                tail = Tail(launch, launch.start_engine("drafter", logs))
            stack.callback(stop_all, [tail.server])
            await rig.await_ready(session, launch.ready_url("drafter"), tail.server)
            with hosts.inside("gateway"):
                server = Server(command, logs / "gateway.log", cores=held.state.other_cores)
            gateway = Gateway(session, tail, server, launch.url("gateway"))
            stack.callback(gateway.stop)
            await gateway.warm_up()
            asker = Asker(session, args.max_tokens)
            await asker.prefill(gateway.endpoint)
            yield Site(hosts, gateway, asker)


async def delays(args: argparse.Namespace, site: Site) -> list[str]:
    shapes = [(ms, 0.0) for ms in args.delays]
    shapes += [(args.fault_delay, args.loss)] if args.loss else []
    work = Workload(PROMPTS, rig.BODY | {"max_tokens": args.max_tokens})
    run = Run(site.asker.session, work)
    found, faults = {}, []
    for turn, (ms, loss) in enumerate(shapes):
        site.hosts.shape(ms / 1000, loss / 100)
        sides = [Side("drafts off", site.gateway.endpoint, drafts=False, is_gateway=True)]
        sides.append(site.gateway.side("drafts on"))
        for at, prompt in enumerate(PROMPTS, turn):
            for side in sides if at % 2 else reversed(sides):
                await run.time(side, [prompt], [rig.SALT], 0, None)
        title = f"{ms:g} ms each way and {loss:g}% loss"
        found[title] = report(work, sides, interrupted=False)
        results.show(title, found[title])
        results.save(args.json, "network-delays", found)
        if found[title].sides[1].overall.against_baseline.identical < len(PROMPTS):
            faults.append(f"an answer was lost or changed at {title}")
    return faults


async def await_growth(gateway: Gateway, count: Callable[[Counters], float]) -> None:
    before = count(await gateway.counters())
    while count(await gateway.counters()) <= before:
        await asyncio.sleep(POLL_SECONDS)


async def await_healthy(site: Site) -> None:
    while True:
        services = (await site.gateway.models()).values()
        if all(replica["healthy"] for service in services for replica in service["replicas"]):
            return
        await asyncio.sleep(POLL_SECONDS)


async def partition(site: Site, host: str, seconds: float, delay: float) -> Partition:
    found, cut, over = Partition(host, seconds), asyncio.Event(), asyncio.Event()
    asker, pieces, prompts = site.asker, itertools.count(1), itertools.cycle(PROMPTS)

    def on_text(_: str) -> None:
        if next(pieces) == HEALTHY_STEPS:
            site.hosts.shape(delay, cut=host)
            cut.set()

    async def ask(*, first: bool = False) -> None:
        prompt = next(prompts)
        try:
            answer = await asker.ask(site.gateway.endpoint, prompt, drafts=True, show=on_text)
        except stream.AnswerError as error:
            if not cut.is_set():
                raise
            log(f"Lost: {error}")
            found.lost += 1
            return await asyncio.sleep(POLL_SECONDS)
        found.answers += 1
        found.equal += asker.is_plain(prompt, answer)
        if first:
            found.pause_seconds = max(gap for _, gap in answer.steps())

    async def keep_asking() -> None:
        while not over.is_set():
            await ask()

    async def timed(wait: Awaitable[None]) -> float | None:
        began = time.monotonic()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wait, GIVE_UP_SECONDS)
            return time.monotonic() - began
        return None

    async def client() -> None:
        await ask(first=True)
        if not cut.is_set():
            raise ToolError("the answer was over before the partition: raise --max-tokens")
        if host == "tail":
            await keep_asking()

    async def fault() -> None:
        await cut.wait()
        await asyncio.sleep(seconds)
        site.hosts.shape(delay)
        # A target that is cut off finishes its answer unseen, so new work comes as it heals.
        await asyncio.gather(watch(), *([keep_asking()] if host == "target" else []))

    async def drafting() -> None:
        """A call has to succeed first: verdicts that the partition held back hold older drafts."""
        began = time.monotonic()
        await await_growth(site.gateway, lambda read: labelled(read, "draft_calls", "ok"))
        found.call_seconds = time.monotonic() - began
        await await_growth(site.gateway, accepted)

    async def watch() -> None:
        found.drafting_seconds, found.healthy_seconds = await asyncio.gather(
            timed(drafting()), timed(await_healthy(site))
        )
        over.set()

    site.hosts.shape(delay)
    await asyncio.gather(client(), fault())
    return found


async def partitions(args: argparse.Namespace, site: Site) -> list[str]:
    for prompt in PROMPTS:
        await site.asker.ask(site.gateway.endpoint, prompt, drafts=False)
    results.head(f"Partitions, at {args.fault_delay:g} ms each way", PARTITION_COLUMNS)
    found, faults = [], []
    for seconds, host in itertools.product(args.partitions, WIRES):
        found.append(point := await partition(site, host, seconds, args.fault_delay / 1000))
        times = (
            point.call_seconds,
            point.drafting_seconds,
            point.healthy_seconds,
            point.pause_seconds,
        )
        equal = f"{point.equal}/{point.answers}"
        results.row(
            [host, f"{seconds:g}", *(format_number(t, 1) for t in times), point.lost, equal]
        )
        results.save(args.json, "network-partitions", found)
        if not point.recovered:
            faults.append(
                f"no recovery in {GOAL_SECONDS:g} s from {seconds:g} s without the {host}"
            )
        if point.lost or point.equal < point.answers:
            faults.append(f"an answer was lost or changed in {seconds:g} s without the {host}")
    return faults


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    async with deploy(args, held) as site:
        faults = await delays(args, site) if "delays" in args.parts else []
        faults += await partitions(args, site) if "partitions" in args.parts else []
    if faults:
        raise ToolError("; ".join(faults))


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=32, prompts=False)
    results.add_parts(parser, PARTS)
    add = parser.add_argument
    add("--delays", type=float, nargs="+", default=[1, 10, 50], metavar="MS", help="each way")
    add("--loss", type=float, default=2, metavar="PERCENT", help="each way (default: 2)")
    add("--partitions", type=float, nargs="+", default=[2, 14], metavar="SECONDS")
    add("--fault-delay", type=float, default=10, metavar="MS", help="with loss and partitions")
    rig.run(parser.parse_args(), measure)


if __name__ == "__main__":
    main()
