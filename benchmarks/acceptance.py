"""The acceptance length of a vLLM target beside an SGLang target's, with all else the same.

    python -m benchmarks.acceptance --prompts question.jsonl

The targets run one after the other, in float32, behind a gateway in ordinary mode with a fixed
draft length and the same tail. Each waits for every draft however long it takes, so that its step
time, which caps its usual wait, does not come into the result. There are no times: on a CPU, vLLM's
mean nothing.
"""

import argparse
import math
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import results, rig
from benchmarks.harness.servers import free_port
from benchmarks.harness.sides import LINK_SECONDS, TAILS, Gateway, Servers, Tail
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench import counters, prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import machine, models, vllm
from spectre.gateway.tools.demo.servers import stop_all
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError, log
from tests.engine.patience import Patience

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENGINES = {"sglang": "SGLang", "vllm": "vLLM"}  # the first is the baseline


@dataclass(frozen=True)
class Trial:
    """One answer. Its steps and draft tokens are from the gateway's counters."""

    text: str
    tokens: int  # after the first, which the prefill gives
    steps: float
    offered: float  # draft tokens


async def measure(args: argparse.Namespace) -> None:
    vllm.require_plugin(vllm.find_program())
    short = rig.short(rig.load_prompts(args))
    if not short:
        raise ToolError(f"no prompt has at most {rig.SHORT} characters")
    groups = len({prompt.group for prompt in short})
    chosen = prompts.choose(short, math.ceil(args.count / groups))[: args.count]
    model = models.find(args.target)
    models.download(model)
    cores = machine.split_cores()
    state = rig.State(args.target, os.getpid(), 0, *cores, tempfile.mkdtemp(prefix="spectre-rig-"))
    log(f"The targets' logs are in {state.logs}")
    patience = Patience(Path(state.logs, "patience"))
    os.environ.update(patience.environment(os.environ))
    async with stream.client() as session:
        held = rig.Rig(session, free_port(), state)  # with no engines of its own
        with patience.for_all(), Servers(held, args.set) as servers:
            (tail,) = await servers.tails(replace(TAILS[args.tail], model=args.drafter))
            trials = {
                engine: await _on_engine(engine, model, held, servers, tail, chosen, args)
                for engine in ENGINES
            }
    results.save(args.json, "acceptance", trials)
    _show(chosen, trials, args.length)


async def _on_engine(
    engine: str,
    model: models.Model,
    held: rig.Rig,
    servers: Servers,
    tail: Tail,
    chosen: list[Prompt],
    args: argparse.Namespace,
) -> list[Trial]:
    log(f"Starting {ENGINES[engine]}")
    launch = replace(held.launch("target", model, target_engine=engine), dtype="float32")
    (logs := Path(held.state.logs, engine)).mkdir()
    started = [launch.start_engine("target", logs)]
    try:
        await rig.await_ready(held.session, launch.ready_url("target"), started[0])
        settings = {"urls": [launch.url("target")], "mode": "ordinary", "draft_length": args.length}
        gateway = await servers.gateway(tail, settings)
        started.append(gateway.server)
        return [await _answer(held, gateway, prompt, args.max_tokens) for prompt in chosen]
    finally:
        stop_all(started)


async def _answer(held: rig.Rig, gateway: Gateway, prompt: Prompt, tokens: int) -> Trial:
    async def settled() -> counters.Counters:  # the link may lag the answer
        await gateway.until(lambda state: not state.get("sequences"), LINK_SECONDS)
        return await gateway.counters()

    before = await settled()
    answer = await stream.ask(held.session, gateway.endpoint, rig.body(prompt.messages, tokens))
    growth: counters.Counters = {}
    counters.add_growth(growth, before, await settled())
    steps, offered = (counters.total(growth, n) for n in ("target_steps", "draft_tokens_offered"))
    trial = Trial(answer.text, answer.tokens - 1, steps, offered)
    if not trial.steps:
        raise ToolError(f"the gateway counted no step for the prompt at {prompt.place}")
    log(f"  {prompt.group}: {_length([trial]):.2f}")
    return trial


def _length(trials: list[Trial]) -> float:
    return sum(trial.tokens for trial in trials) / sum(trial.steps for trial in trials)


def _show(chosen: list[Prompt], trials: dict[str, list[Trial]], length: int) -> None:
    columns = ["Target", "Steps", "Draft tokens a step", "Acceptance length", "By prompt"]
    results.head(f"{len(chosen)} prompts, with drafts of {length} tokens", columns)
    for engine, own in trials.items():
        steps = sum(trial.steps for trial in own)
        offered = sum(trial.offered for trial in own) / steps
        spread = results.spread([_length([trial]) for trial in own], 2)
        results.row(
            [ENGINES[engine], f"{steps:.0f}", f"{offered:.2f}", f"{_length(own):.2f}", spread]
        )
    base, other = trials.values()
    pairs = list(zip(base, other, strict=True))
    ratios = results.spread([_length([b]) / _length([a]) for a, b in pairs], 3, "x")
    print(f"\nvLLM over SGLang: {_length(other) / _length(base):.3f}x; by prompt, {ratios}.")
    print("Figures by prompt are the median, with the least and the most.")
    print(f"{sum(a.text == b.text for a, b in pairs)} of {len(pairs)} answers are equal.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    results.add_options(parser, max_tokens=64)
    add = parser.add_argument
    add("--target", default=TARGET, metavar="MODEL", help="default: %(default)s")
    add("--drafter", default=demo.DRAFTER, metavar="MODEL", help="default: %(default)s")
    add("--tail", choices=["llama.cpp", "sglang"], default="llama.cpp", help="its engine")
    add("--count", type=int, default=6, help="of short prompts (default: %(default)s)")
    add("--length", type=int, default=4, help="of each draft (default: %(default)s)")
    try:
        signal = run_until_signalled(measure(parser.parse_args()))
    except (ToolError, stream.AnswerError) as error:
        sys.exit(f"error: {error}")
    sys.exit(signal and 128 + signal)


if __name__ == "__main__":
    main()
