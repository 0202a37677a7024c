"""Runs one of the parts that need engines, which prints Markdown.

python -m benchmarks.gpu.part exactness DTYPE LOGS
python -m benchmarks.gpu.part speed BATCH LOGS
python -m benchmarks.gpu.part stacked exactness|speed LOGS
"""

import sys
from pathlib import Path

import uvloop

from benchmarks.gpu import exactness, speed, stacked

if __name__ == "__main__":
    kind, value, folder = sys.argv[1:]
    logs = Path(folder)
    if kind == "speed":
        part = speed.run(int(value), logs)
    else:
        part = {"exactness": exactness, "stacked": stacked}[kind].run(value, logs)
    sys.exit(0 if uvloop.run(part) else "A check failed: see the table.")
