import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.verify.cases import KERNEL_RUNS


@pytest.mark.skipif(KERNEL_RUNS, reason="the Triton cases run in this process")
def test_the_triton_cases_pass_under_the_interpreter():
    folder = Path(__file__).parent
    # numpy warns of the NaN and infinity that a GPU passes on in silence.
    options = ["-q", "--noconftest", "-k", "kernel", "-W", "ignore::RuntimeWarning"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, folder],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
