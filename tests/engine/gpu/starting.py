"""The tests' side of faked.py."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from spectre.engine_patches.protocol import TARGET_VARIABLE
from tests.engine.gpu.shapes import SHAPES, eagle3_head

CHAIN = "--speculative-num-steps", 3, "--speculative-eagle-topk", 1
EAGLE3, NEXTN = (("--speculative-algorithm", name, *CHAIN) for name in ("EAGLE3", "NEXTN"))


@contextlib.contextmanager
def faked_gpu(log, *, only_arguments=False):
    """Gives a function that starts a server, or only resolves its arguments, and describes it."""
    env = {name: value for name, value in os.environ.items() if name != "SPECTRE_CPU"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-m", "tests.engine.gpu.faked"],
            cwd=Path(__file__).parents[3],
            env=env | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):

        @functools.cache
        def start(gpu, name, *flags, fails=False, architecture=None, variable="", **changes):
            """`variable` is the value of SPECTRE_TARGET, and `changes` go to config.json."""
            config, weights_gb, ranks = SHAPES[name]
            config = config | changes | ({"architectures": [architecture]} if architecture else {})
            case = {
                "gpu": gpu,
                "config": config,
                "head": eagle3_head(config) if "EAGLE3" in flags else None,
                "weights_gb": weights_gb,
                "flags": ("--tp-size", ranks, *flags),
                "env": {TARGET_VARIABLE: variable},
                "only_arguments": only_arguments,
            }
            logged = len(log.read_text())
            print(json.dumps(case), file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, log.read_text()
            found = json.loads(line)
            assert ("error" in found) == fails, found.get("error")
            return found | {"log": log.read_text()[logged:]}

        yield start
