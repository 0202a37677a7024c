import re
from pathlib import Path

from prometheus_client import CollectorRegistry

from spectre.gateway.draft_metrics import DraftMetrics


def test_the_manual_lists_every_metric_of_speculation():
    registry = CollectorRegistry()
    DraftMetrics(registry)
    names = {f.name + "_total" * (f.type == "counter") for f in registry.collect()}
    page = (Path(__file__).parents[2] / "docs" / "speculation.md").read_text()
    assert set(re.findall(r"^\| `(spectre_\w+)`", page, re.MULTILINE)) == names
