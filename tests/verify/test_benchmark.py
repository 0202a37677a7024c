import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "verify_kernel.py"
# None in sys.modules makes an import fail, as on a machine with torch and triton alone.
WITHOUT_INSTALL = """
import runpy, sys
sys.modules.update(dict.fromkeys(["spectre", "sglang", "msgspec", "aiohttp", "flashinfer"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_benchmark_runs_from_a_bare_checkout(tmp_path):
    options = "--batch", "5", "--width", "2", "3", "--vocab", "999", "--skip", "compile"
    command = [sys.executable, "-c", WITHOUT_INSTALL, BENCHMARK, *options]
    rows = [line.split() for line in subprocess.check_output(command, cwd=tmp_path).splitlines()]
    shapes = [tuple(map(int, row[:3])) for row in rows if row[0].isdigit()]
    assert shapes == [(5, 2, 999), (5, 3, 999)]
