import os
import subprocess
import sys
from pathlib import Path


def test_the_stand_ins_equal_sglangs_kernels_under_tritons_interpreter():
    """In a process of its own: Triton reads the variable when a kernel is defined."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")],
        env={**os.environ, "TRITON_INTERPRET": "1", "SPECTRE_CPU": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
