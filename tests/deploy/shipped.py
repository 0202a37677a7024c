"""The deployment files, as the tests read them."""

import json
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
COMPOSE = CONFIGS / "compose/compose.yaml"
KUBERNETES = CONFIGS / "kubernetes"
HELM = CONFIGS / "helm"
CHART = HELM / "spectre"
LAYOUTS = ("front-door", "sidecar")


def read(path):
    return yaml.safe_load(path.read_text())


def by_kind(path):
    return {each["kind"]: each for each in yaml.safe_load_all(path.read_text())}


def named(items, name):
    return next(item for item in items if item["name"] == name)


def flag(words, name):
    return re.search(rf"--{name}[= ](\S+)", " ".join(words))[1]


def secret_keys():
    """What the manual tells an operator to put in the Secret."""
    return re.findall(r"--from-literal=([\w-]+)=", (ROOT / "docs/deploy.md").read_text())


def alerts():
    groups = read(CONFIGS / "prometheus/alerts.yaml")["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboard_queries():
    panels = json.loads((CONFIGS / "grafana/spectre.json").read_text())["panels"]
    return [target for panel in panels for target in panel.get("targets", ())]
