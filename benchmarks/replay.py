"""Simulated: the real controller on recorded answers, with stated step and draft times.

    python -m benchmarks.replay traces.json [--steps MS ...] [--call MS MS] [--streams N ...]

It prints what each part of the controller adds.
"""

import argparse
import json
import math
import random
from functools import partial
from pathlib import Path

from benchmarks.harness import results
from spectre.gateway.speculation.profile import CallTime, Profile
from tests.speculation.world import NONSENSE, Script, World


class Trace(Script):
    def __init__(self, recorded):
        self.group, self.prompt = recorded["group"], recorded["prompt"]
        self.tokens = recorded["answer"]
        self.tail = [[(token, math.exp(p)) for token, p in top] for top in recorded["tail"]]

    def choices(self, at, lost):
        """Off the answer's path nothing was recorded: the drafter is as sure as somewhere else."""
        if not lost:
            return self.tail[at]
        (_, first), (_, second) = random.Random(at).choice(self.tail)
        return (NONSENSE, first), (NONSENSE - 2, second)


def assumed(name, step_ms, overhead_ms, token_ms, **fields):
    times = {"step_ms": step_ms, "call_ms": {1: CallTime(overhead_ms, token_ms)}}
    return Profile(target=name, acceptance=0, **times, **fields)


# Assumed, not measured: a 32B model bound by memory up to about 200 rows, and a 0.6B drafter.
GPU = assumed("GPU", {1: 22, 64: 25, 192: 30, 1024: 120}, 3, 2.5, widths=(1, 3, 5, 8))
PER_SEQUENCE = {"CPU": 0.3, "GPU": 0.004}  # what each further sequence adds to a call


def replay(traces, machine, streams=1, mode="auto", runners_up=True, **settings):
    """The speed-up in all and by group, after one pass in which the estimates are learned."""
    costs = {"step": machine.step, "call": partial(machine.call, 1)}
    costs["per_sequence"] = PER_SEQUENCE[machine.target]
    world = World(mode, **costs, widths=machine.widths, **settings)
    Trace.names_runners_up = runners_up
    cycle = traces * -(-streams // len(traces))
    waves = [cycle[at : at + streams] for at in range(0, len(cycle) - streams + 1, streams)]
    for wave in waves[-1:] if streams > 1 else waves[-3:]:
        world.run(wave)
    world.spent.clear()
    tail_seconds = sum(tail.drafting_seconds for tail in world.tails.values())
    plain, drafted, tokens = {}, {}, 0
    for wave in waves:
        made, seconds = world.run(wave)
        lengths = [len(trace.tokens) for trace in wave]
        batches = [sum(length > at for length in lengths) for at in range(1, max(lengths))]
        for group in ("all", wave[0].group):
            plain[group] = plain.get(group, 0) + sum(n * machine.step(n) for n in batches)
            drafted[group] = drafted.get(group, 0) + seconds
        tokens += made
    world.spent["tail"] = sum(t.drafting_seconds for t in world.tails.values()) - tail_seconds
    return {group: plain[group] / drafted[group] for group in plain}, world.spent, tokens


def ladder(traces, machine, streams):
    results.head(
        f"{machine.target}, {streams} streams (simulated)",
        ["Policy", "Speed-up", "Worst group", "Tokens a step", "Rows", "Wait ms", "Tail ms"],
    )
    fixed = [
        (replay(traces, machine, streams, "hybrid", length=width - 1), width - 1)
        for width in machine.widths[1:]
    ]
    best, length = max(fixed, key=lambda each: each[0][0]["all"])
    rungs = {
        "length, wait and drafting ahead chosen": {"confidences": False, "lookup": False},
        "and the drafter's confidence": {"runners_up": False, "lookup": False},
        "and lookup": {"runners_up": False},
        "and drafts for the likeliest rollbacks": {},
        "lookup alone, with no tail": {"tails": ()},
    }
    rows = {f"the paper's, at its best length ({length})": best}
    rows |= {name: replay(traces, machine, streams, **rung) for name, rung in rungs.items()}
    for name, (gains, spent, tokens) in rows.items():
        rounds, worst = spent["rounds"], f"{min(gains.values()):.2f}x" if streams == 1 else ""
        steps = spent["sequences"]
        figures = [f"{tokens / steps:.2f}", f"{spent['rows'] / steps:.1f}"]
        times = [f"{1000 * spent[part] / rounds:.0f}" for part in ("wait", "tail")]
        results.row([name, f"{gains['all']:.2f}x", worst, *figures, *times])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="from benchmarks.traces")
    add("--steps", nargs="+", type=float, required=True, help="ms for 1, 2, 3, ... rows")
    add("--call", nargs=2, type=float, required=True, help="ms for a call, and for each token")
    add("--streams", nargs="+", type=int, default=[1, 4])
    add("--gpu-streams", nargs="*", type=int, default=[1, 32])
    args = parser.parse_args()
    traces = [Trace(each) for each in json.loads(args.traces.read_text())]
    cpu = assumed("CPU", dict(enumerate(args.steps, 1)), *args.call)
    for machine, counts in ((cpu, args.streams), (GPU, args.gpu_streams)):
        for streams in counts:
            ladder(traces, machine, streams)


if __name__ == "__main__":
    main()
