"""The plugin's own time in the scheduler for each step, at batch 128, on a real SGLang.

    python -m benchmarks.step_overhead [--against CHECKOUT]

The engine runs as on a GPU: with the overlap scheduler and padded widths. Tagged requests get a
draft after every verdict. CHECKOUT is another release, which takes turns with this one.
"""

import asyncio
import json
import os
import random
import shutil
import statistics
from pathlib import Path

from benchmarks.harness import results, step_clock, tiny_engines
from benchmarks.harness.servers import LocalServer
from benchmarks.harness.tiny_engines import BATCH, Drafter
from tests.engine.miniature.traffic import prompt, request
from tests.engine.scripted import Scripted

TOKENS = 400
*OTHER_CORES, SCHEDULER_CORE = sorted(os.sched_getaffinity(0))
# Each case's draft length, and the seconds that the target may wait for a draft.
CASES = {
    "untagged": (0, 0.0),
    "no drafts": (0, 0.0),
    "drafts ahead": (32, 0.0),
    "waits for drafts": (7, 1.0),
}


def install_clock(folder: Path) -> dict[str, str]:
    info = folder / "step_clock-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: step_clock\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nclock = step_clock:register\n")
    shutil.copy(step_clock.__file__, folder)
    log, core = str(folder / "steps"), str(SCHEDULER_CORE)
    return {"SPECTRE_CPU_OVERLAP": "1", step_clock.LOG: log, step_clock.CORE: core}


async def measure(engines: dict[str, LocalServer], rounds: int) -> dict:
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
    args = tiny_engines.arguments(__doc__, rounds=5)
    os.sched_setaffinity(0, OTHER_CORES)
    with tiny_engines.start(args.against, install=install_clock) as engines:
        medians = asyncio.run(measure(engines, args.rounds))
    title = "Thread milliseconds a step: the median round (least to most)"
    results.head(title, ["Case", "Side", *step_clock.PARTS])
    for names, rounds in medians.items():
        columns = ([1000 * each[part] for each in rounds] for part in step_clock.PARTS)
        results.row([*names, *(results.spread(column, 2) for column in columns)])


if __name__ == "__main__":
    main()
