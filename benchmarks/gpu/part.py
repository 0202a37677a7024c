"""Runs one of the parts that need engines, which prints Markdown.

python -m benchmarks.gpu.part exactness|vllm-exactness DTYPE LOGS
python -m benchmarks.gpu.part speed|vllm-speed BATCH LOGS
python -m benchmarks.gpu.part stacked exactness|speed LOGS
"""

import sys
from pathlib import Path

import uvloop

from benchmarks.gpu import exactness, speed, stacked, vllm_parts

KINDS = {
    "exactness": exactness.run,
    "speed": speed.run,
    "stacked": stacked.run,
    "vllm-exactness": vllm_parts.run_exactness,
    "vllm-speed": vllm_parts.run_speed,
}

if __name__ == "__main__":
    kind, value, folder = sys.argv[1:]
    part = KINDS[kind](int(value) if value.isdecimal() else value, Path(folder))
    sys.exit(0 if uvloop.run(part) else "A check failed: see the table.")
