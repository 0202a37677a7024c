import os
import subprocess
import sys
from importlib import metadata

import pytest

from benchmarks.gpu import bundle

PYTHON = "{}.{}".format(*sys.version_info)
NORMS = """
import torch, sgl_kernel
torch.manual_seed(0)
x, residual, weight = torch.randn(3, 48), torch.randn(3, 48), torch.randn(48)
def expected(values):
    return torch.nn.functional.rms_norm(values, (48,), weight, 0.01)
torch.testing.assert_close(sgl_kernel.rmsnorm(x, weight, 0.01), expected(x))
total = x + residual
sgl_kernel.fused_add_rmsnorm(x, residual, weight, 0.01)
torch.testing.assert_close((x, residual), (expected(total), total))
sgl_kernel.moe_sum_reduce()
"""


@pytest.fixture
def files(tmp_path):
    """In place of the report, a program that prints what it was started with."""
    program = tmp_path / "files/benchmarks/gpu/__main__.py"
    program.parent.mkdir(parents=True)
    program.write_text("import sys, packed; print(sys.argv[1:]); sys.exit(7)")
    (tmp_path / "files/site").mkdir()
    (tmp_path / "files/site/packed.py").touch()
    return tmp_path / "files"


def run(path, *arguments):
    env = os.environ | {"XDG_CACHE_HOME": str(path.parent / "cache"), "PYTHONPATH": ""}
    command = [sys.executable, path, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_one_command_unpacks_and_runs_it(files, tmp_path):
    bundle.pack(files, PYTHON, tmp_path / "bundle.pyz")
    for _ in range(2):
        result = run(tmp_path / "bundle.pyz", "speed-1")
        assert (result.returncode, result.stdout) == (7, "['speed-1']\n"), result.stderr
    assert len(list((tmp_path / "cache/spectre").iterdir())) == 1


def test_another_python_is_refused(files, tmp_path):
    bundle.pack(files, "3.99", tmp_path / "bundle.pyz")
    result = run(tmp_path / "bundle.pyz")
    assert result.returncode == 1 and f"--python {PYTHON}" in result.stderr


def test_a_bundle_over_the_limit_is_not_kept(files, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BYTES", 1000)
    with pytest.raises(SystemExit, match="over"):
        bundle.pack(files, PYTHON, tmp_path / "bundle.pyz")
    assert not (tmp_path / "bundle.pyz").exists()


def test_the_engines_find_the_plugins_in_it(tmp_path):
    bundle.add_sources(tmp_path)
    (packed,) = metadata.distributions(path=[str(tmp_path / "site")])
    installed = metadata.distribution("spectre-gateway").entry_points
    assert set(packed.entry_points) == {e for e in installed if e.group != "console_scripts"}
    for entry in packed.entry_points:
        assert (tmp_path / "site").joinpath(*entry.module.split("."), "__init__.py").exists()


def test_the_stand_in_norms_equal_torchs_and_other_kernels_refuse():
    env = os.environ | {"PYTHONPATH": str(bundle.HERE / "standins"), "TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", NORMS], env=env, capture_output=True, text=True)
    assert result.stderr.endswith("sgl_kernel.moe_sum_reduce is not in the bundle\n"), result.stderr
