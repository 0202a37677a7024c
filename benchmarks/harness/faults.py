"""A llama.cpp tail that fails in mid-answer, and goes on failing through a second answer.

Only the time from the fault on counts, so of the tables' ratios only the decode rate's is fair.
Stock SGLang answers each prompt just before or after.
"""

import argparse
import asyncio
import contextlib
import signal
from dataclasses import replace
from itertools import accumulate

import psutil

from benchmarks.harness import results, rig
from benchmarks.harness.plain import PROMPTS
from benchmarks.harness.sides import TAILS, Gateway, Servers, Tail
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.bench.report import report
from spectre.gateway.tools.bench.trials import Side, Trial, Workload
from spectre.gateway.tools.demo.servers import stop_all
from spectre.gateway.tools.terminal import ToolError

HEALTHY_STEPS = 5
SLOW_PERIOD = 0.2  # seconds
FLAP_SECONDS = 1.5, 3.0  # dead, then starting and alive


def send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


async def frozen(tail: Tail) -> None:
    send(signal.SIGSTOP, tail.server.descendants())


async def killed(tail: Tail) -> None:
    send(signal.SIGKILL, tail.server.descendants())


async def slow(tail: Tail) -> None:
    processes = tail.server.descendants()
    while True:
        send(signal.SIGSTOP, processes)
        await asyncio.sleep(0.9 * SLOW_PERIOD)
        send(signal.SIGCONT, processes)
        await asyncio.sleep(0.1 * SLOW_PERIOD)


async def flapping(tail: Tail) -> None:
    while True:
        send(signal.SIGKILL, tail.server.descendants())
        await asyncio.sleep(FLAP_SECONDS[0])
        stop_all([tail.server])
        tail.server.start()
        await asyncio.sleep(FLAP_SECONDS[1])


FAULTS = {fault.__name__: fault for fault in (frozen, killed, slow, flapping)}


def since(answer: stream.Answer, characters: int) -> stream.Answer:
    """From the arrival that brought its text to that length. It keeps its whole text."""
    lengths = accumulate(len(arrival.text) for arrival in answer.arrivals)
    at = next(index for index, length in enumerate(lengths) if length >= characters)
    text = "".join(arrival.text for arrival in answer.arrivals[: at + 1])
    first = stream.Arrival(answer.arrivals[at].seconds, answer.arrivals[at].tokens, text)
    return stream.Answer((first, *answer.arrivals[at + 1 :]), answer.prompt_tokens, stepwise=True)


async def suffer(
    name: str, held: rig.Rig, gateway: Gateway, pair: list[Prompt], tokens: int
) -> tuple[list[Trial], list[Trial]]:
    """The gateway's two answers, and the baseline's."""
    healthy: list[str] = []
    fault: list[asyncio.Task[None]] = []

    def on_text(text: str) -> None:
        if not fault:
            healthy.append(text)
            if len(healthy) > HEALTHY_STEPS:
                fault.append(asyncio.create_task(FAULTS[name](gateway.tail)))

    async def ask(server: Endpoint, prompt: Prompt) -> Trial:
        show = on_text if server is gateway.endpoint else None
        answer = await stream.ask(
            held.session, server, rig.body(prompt.messages, tokens), show=show
        )
        return Trial(prompt, 0, answer, answer.seconds)

    try:
        plain = [await ask(held.stock, pair[0])]
        first = await ask(gateway.endpoint, pair[0])
        if not fault:
            raise ToolError("the answer was over before the fault: raise --fault-tokens")
        first = replace(first, answer=since(first.answer, len("".join(healthy))))
        second = await ask(gateway.endpoint, pair[1])
        if fault[0].done():
            fault[0].result()  # raises if the fault itself broke down
    finally:
        for task in fault:
            task.cancel()
        send(signal.SIGKILL, gateway.tail.server.descendants())
    return [first, second], [*plain, await ask(held.stock, pair[1])]


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    saved = {}
    pair = PROMPTS[::2]  # the two in prose
    await held.prefill(pair)
    work = Workload(pair, rig.BODY | {"max_tokens": args.fault_tokens})
    with Servers(held, args.set) as servers:
        for name in args.faults:
            (tail,) = await servers.tails(TAILS["llama.cpp"])
            gateway = await servers.gateway(tail)
            trials, plain = await suffer(name, held, gateway, pair, args.fault_tokens)
            servers.stop()
            sides = [Side("stock", held.stock, trials=plain)]
            sides.append(Side(name, gateway.endpoint, trials=trials))
            saved[name] = report(work, sides, interrupted=False)
            results.show(f"A tail that is {name}, from the fault on", saved[name])
            results.save(args.json, "faults", saved)
