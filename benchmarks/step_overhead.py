"""The plugin's own time in the scheduler for each step, at batch 128, on a real SGLang.

    python -m benchmarks.step_overhead [--against CHECKOUT]

The engine runs as on a GPU: with the overlap scheduler and padded widths. Tagged requests get a
draft after every verdict. CHECKOUT is another release, which takes turns with this one.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import results, step_clock
from benchmarks.harness.servers import free_port
from spectre.engine_patches.protocol import Draft
from tests.engine.forked import CPU_ENVIRONMENT
from tests.engine.miniature import models
from tests.engine.miniature.traffic import prompt, request
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN, Server

BATCH, TOKENS = 128, 400
*OTHER_CORES, SCHEDULER_CORE = sorted(os.sched_getaffinity(0))
# Each case's draft length, and the seconds that the target may wait for a draft.
CASES = {
    "untagged": (0, 0.0),
    "no drafts": (0, 0.0),
    "drafts ahead": (32, 0.0),
    "waits for drafts": (7, 1.0),
}


class Drafter(Scripted):
    def __init__(self, url: str, answers: dict, length: int, wait: float) -> None:
        super().__init__(url, "right", answers)
        self._length, self._wait = length, wait

    def _drafts(self, sequence: int) -> list[Draft]:
        followed = self.open[sequence]
        at, (answer,) = len(followed.output), self.answers[followed.name, followed.prompt]
        tokens = tuple(answer[at : at + self._length])
        return [Draft(sequence, at, tokens, 7, self._wait)] if tokens else []


def start(checkout: Path, model: Path, folder: Path) -> Server:
    (folder / "spectre").mkdir(parents=True)
    for package in ("gateway", "compression", "engine_patches"):
        (folder / "spectre" / package).symlink_to(checkout.resolve() / package)
    info = folder / "step_clock-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: step_clock\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nclock = step_clock:register\n")
    shutil.copy(step_clock.__file__, folder)
    port = free_port()
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model, *PLUGIN]
    command += ["--device", "cpu", "--dtype", "float32", "--port", port, "--context-length", 512]
    command += ["--max-total-tokens", 65536, "--max-running-requests", BATCH]
    env = {"PYTHONPATH": str(folder), "SPECTRE_CPU_OVERLAP": "1", step_clock.LOG: f"{folder}/steps"}
    env[step_clock.CORE] = str(SCHEDULER_CORE)
    return Server(command, port, folder / "log", CPU_ENVIRONMENT | env)


async def measure(engines: dict[str, Server], rounds: int) -> dict:
    """Each round's median step, by case and side."""
    rand = random.Random(0)
    body = request([prompt(rand, 8) for _ in range(BATCH)], TOKENS, ignore_eos=True)
    async with Scripted(next(iter(engines.values())).url, "silent") as recorder:
        await recorder.generate("r", body)
        await recorder.all_closed()
    medians: dict = {}
    for _ in range(rounds):
        for case, (length, wait) in CASES.items():
            for side, engine in engines.items():
                log = engine.log.with_name("steps")
                log.write_text("")
                async with Drafter(engine.url, recorder.answers, length, wait) as drafter:
                    if case == "untagged":
                        await asyncio.to_thread(engine.post, "/generate", body)
                    else:
                        await drafter.generate("r", body)
                    await drafter.all_closed()
                steps = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
                full = [s for s in steps if (s["batch"], s["width"]) == (BATCH, 8 if length else 1)]
                median = {p: statistics.median(s[p] for s in full) for p in step_clock.PARTS}
                medians.setdefault((case, side), []).append(median)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, OTHER_CORES)
    sides = {"this checkout": Path(__file__).parents[1]}
    if args.against:
        sides["the other"] = args.against
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        model = models.save_llama(Path(name)) / "model"
        engines = {
            side: stack.enter_context(start(checkout, model, Path(name, str(index))))
            for index, (side, checkout) in enumerate(sides.items())
        }
        medians = asyncio.run(measure({s: e.wait() for s, e in engines.items()}, args.rounds))
    title = "Thread milliseconds a step: the median round (least to most)"
    results.head(title, ["Case", "Side", *step_clock.PARTS])
    for names, rounds in medians.items():
        columns = ([1000 * each[part] for each in rounds] for part in step_clock.PARTS)
        cells = (f"{statistics.median(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
        results.row([*names, *cells])


if __name__ == "__main__":
    main()
