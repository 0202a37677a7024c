import json
import subprocess
import sys
from pathlib import Path

from benchmarks.verify_kernel import Result, summarize

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "verify_kernel.py"
# None in sys.modules makes an import fail, as on a machine with torch and triton alone.
WITHOUT_INSTALL = """
import runpy, sys
sys.modules.update(dict.fromkeys(["spectre", "sglang", "msgspec", "aiohttp", "flashinfer"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_benchmark_runs_from_a_bare_checkout(tmp_path):
    options = "--batch", "5", "--width", "2", "3", "--vocab", "999", "--json", "results.json"
    command = [sys.executable, "-c", WITHOUT_INSTALL, BENCHMARK, *options]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| 5 ")]
    assert [row[:3] for row in rows] == [["5", "2", "999"], ["5", "3", "999"]] * 2
    report = json.loads((tmp_path / "results.json").read_text())
    assert [shape["bytes"] for shape in report["shapes"]] == [10 * 999 * 4, 15 * 999 * 4]
    assert f"eager torch: {report['least_over_eager']:.1f}x" in lines[-1]


def test_only_large_logits_count_for_the_share_of_bandwidth():
    results = [
        Result(1, 1, 1, size, {"ours": 1.0, "eager": eager}, {}, share)
        for size, eager, share in [(10**6, 6.0, 0.1), (256 * 10**6, 9.0, 0.8), (10**9, 8.0, 0.9)]
    ]
    assert summarize(results) == {"least_over_eager": 6.0, "least_share_of_bandwidth": 0.8}
