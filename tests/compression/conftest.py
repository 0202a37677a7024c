import sys
from pathlib import Path

import pytest

from spectre.compression import lingua


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Selects the scripted worker. Given as its model, this file gets its pid for each text."""
    script = Path(__file__).with_name("scripted_worker.py")
    monkeypatch.setattr(lingua, "WORKER", (sys.executable, str(script)))
    (file := tmp_path / "calls").touch()
    return file
