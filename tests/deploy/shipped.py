"""The deployment files, as the tests read them."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
COMPOSE = CONFIGS / "compose/compose.yaml"
KUBERNETES = CONFIGS / "kubernetes"
LAYOUTS = ("front-door", "sidecar")


def read(path):
    return yaml.safe_load(path.read_text())


def by_kind(path):
    return {each["kind"]: each for each in yaml.safe_load_all(path.read_text())}


def named(items, name):
    return next(item for item in items if item["name"] == name)


def alerts():
    groups = read(CONFIGS / "prometheus/alerts.yaml")["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboard_queries():
    panels = json.loads((CONFIGS / "grafana/spectre.json").read_text())["panels"]
    return [target for panel in panels for target in panel.get("targets", ())]
