"""docs/metrics.md against the code."""

import re
from pathlib import Path
from typing import get_args

from spectre.gateway.config.schema import Config
from spectre.gateway.server.app import Gateway
from spectre.gateway.shadow.limits import Reason
from spectre.gateway.speculation import reasons

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "metrics.md").read_text()


async def test_the_manual_lists_every_metric_with_its_labels():
    gateway = Gateway(Config(models={}))
    served = {
        each._name + "_total" * (each._type == "counter"): ", ".join(each._labelnames)
        for each in gateway.metrics.registry._collector_to_names
    }
    await gateway.close()
    rows = re.findall(r"^\| `(spectre_\w+)` \|([^|]*)\|", MANUAL, re.MULTILINE)
    plugin = "".join(path.read_text() for path in (ROOT / "engine_patches").rglob("*.py"))
    for name in re.findall(r'Counter\(\s*"(spectre_\w+?)(?:_total)?"', plugin):
        served[f"{name}_total"] = ""
    assert sorted((name, labels.strip()) for name, labels in rows) == sorted(served.items())
    assert set(re.findall(r"`(spectre_\w+)", MANUAL)) == set(served)


def test_the_manual_lists_every_reason_for_skipping_an_answer():
    [row] = re.findall(r"^\| `spectre_shadow_skipped_total`(.*)", MANUAL, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row)) == set(get_args(Reason))


def test_the_manual_lists_every_reason_for_having_no_drafts():
    table = (ROOT / "docs" / "speculation.md").read_text().split("| Reason |")[1]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(get_args(reasons.Reason))
