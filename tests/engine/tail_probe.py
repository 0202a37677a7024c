"""A second SGLang plugin, for tests of the drafter plugin: a trace, short ticks and a fault.

`environment` makes an engine load it.
"""

import os
import shutil
import sys
import time

TRACE = "TAIL_PROBE_TRACE"  # a letter for each pass: n for native, d for draft, p for prompt
GRAPHS = "TAIL_PROBE_GRAPHS"  # take the path of a GPU whose largest graph has this many rows
TICK_SECONDS = 0.1
MORTAL = "mortal"  # only streams with this salt expire, so that no other test races the clock
SLOW, SLOW_SECONDS = "slow", 0.1  # each draft pass with a stream of this salt takes so long
FAULT = "fault"  # a stream with this salt raises an exception in its draft step
# A draft pass with a stream of this salt also traces what would cross to a GPU: u for an upload,
# r for a read, w for a wait for the device. It adds e if no graph would hold it.
WATCHED = "watched"
READS = {"tolist", "item", "cpu", "numpy", "__bool__", "__float__", "__index__", "__int__"}


def environment(folder):
    info = folder / "tail_probe-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tail_probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = tail_probe:register\n")
    shutil.copy(__file__, folder)
    paths = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    return {"PYTHONPATH": paths, TRACE: str(folder / "trace")}


def register():
    from unittest import mock

    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import get_parallel
    from torch.overrides import TorchFunctionMode

    from spectre.engine_patches.sglang_tail import ipc, passes, stepping
    from spectre.engine_patches.sglang_tail.drafting import Drafting

    graph_rows = int(os.environ.get(GRAPHS, 0))

    def note(letter):
        if get_parallel().tp_rank == 0:
            with open(os.environ[TRACE], "a") as file:
                file.write(letter)

    class Transfers(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            if sys._getframe(1).f_code.co_filename == passes.__file__:
                from_list = name == "__getitem__" and isinstance(args[1], list)
                if name in ("to", "new_tensor") or from_list or "device" in kwargs:
                    note("u")
                elif name in READS:
                    note("r")
                elif name.endswith("softmax") and len(args[0]) > graph_rows > 0:
                    note("e")
            return function(*args, **kwargs)

    def trace(owner, name, letter):
        original = getattr(owner, name)

        def method(first, work, *rest):
            salts = {job.stream.salt for job in work} if letter == "d" else ()
            if FAULT in salts:
                raise ZeroDivisionError("sabotage")
            note(letter)
            if SLOW in salts:
                time.sleep(SLOW_SECONDS)
            if WATCHED not in salts:
                return original(first, work, *rest)
            device = first._scheduler.device_module
            with Transfers(), mock.patch.object(device, "synchronize", lambda: note("w")):
                return original(first, work, *rest)

        setattr(owner, name, method)

    trace(Scheduler, "run_batch", "n")
    trace(stepping, "draft", "d")
    trace(stepping, "read", "p")
    if graph_rows:
        passes.graph_rows = lambda _: graph_rows

    def tick(self, message, original=Drafting.tick):
        for stream in self._streams.values():
            stream.idle_ticks *= stream.salt == MORTAL
        original(self, message)

    Drafting.tick, ipc.TICK_SECONDS = tick, TICK_SECONDS
