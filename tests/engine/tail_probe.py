"""A second SGLang plugin, for tests of the drafter plugin: a trace, short ticks and a fault.

`environment` makes an engine load it.
"""

import os
import shutil

TRACE = "TAIL_PROBE_TRACE"  # a letter for each pass: n for native, d for draft, p for prompt
GRAPHS = "TAIL_PROBE_GRAPHS"  # take the path of a GPU with graphs
TICK_SECONDS = 0.1
MORTAL = "mortal"  # only streams with this salt expire, so that no other test races the clock
FAULT = "fault"  # a stream with this salt raises an exception in its draft step


def environment(folder):
    info = folder / "tail_probe-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tail_probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = tail_probe:register\n")
    shutil.copy(__file__, folder)
    return {"PYTHONPATH": str(folder), TRACE: str(folder / "trace")}


def register():
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import get_parallel

    from spectre.engine_patches.sglang_tail import ipc, stepping
    from spectre.engine_patches.sglang_tail.drafting import Drafting
    from spectre.engine_patches.sglang_tail.passes import Passes

    def trace(owner, name, letter):
        original = getattr(owner, name)

        def method(first, work, *rest):
            if letter == "d" and any(job.stream.salt == FAULT for job in work):
                raise ZeroDivisionError("sabotage")
            if get_parallel().tp_rank == 0:
                with open(os.environ[TRACE], "a") as file:
                    file.write(letter)
            return original(first, work, *rest)

        setattr(owner, name, method)

    trace(Scheduler, "run_batch", "n")
    trace(stepping, "draft", "d")
    trace(stepping, "read", "p")
    if os.environ.get(GRAPHS):
        Passes.has_graphs = lambda _: True

    def tick(self, message, original=Drafting.tick):
        for stream in self._streams.values():
            stream.idle_ticks *= stream.salt == MORTAL
        original(self, message)

    Drafting.tick, ipc.TICK_SECONDS = tick, TICK_SECONDS
