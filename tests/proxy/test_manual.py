"""The reference tables of docs/gateway.md and docs/config.md against the code."""

import inspect
import json
import re
from pathlib import Path

import pytest

from spectre.gateway.config import loader, schema
from spectre.gateway.proxy.routes import GENERATION
from spectre.gateway.server import admin
from spectre.gateway.server import command as serve

ROOT = Path(__file__).parents[2]


def section(page, title):
    """Up to the next heading."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"^#+ {title}\n(.*?)(?=^#+ |\Z)", text, re.M | re.S)[1]


def rows(page, title):
    """The cells of the section's table rows, without their headers and backticks."""
    lines = re.findall(r"^\| .*(?=\n(?!\|-))", section(page, title), re.M)
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def test_flags(capsys):
    with pytest.raises(SystemExit):
        serve.main(["--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert {row[0].split()[0] for row in rows("gateway.md", "Flags")} == flags


def test_routes():
    own = set(re.findall(r'case "(/spectre/[\w.]*)"', inspect.getsource(admin)))
    assert {row[0] for row in rows("gateway.md", "Routes")} == own
    drafted = re.findall(r"`(/[\w/]+)`", section("gateway.md", "Routes that get drafts"))
    assert drafted == [*GENERATION]


def test_errors():
    source = "".join(path.read_text() for path in (ROOT / "gateway").rglob("*.py"))
    raised = set(re.findall(r'GatewayError\(\s*(\d+),\s*"(\w+)"', source))
    listed = {(row[0], row[1]) for row in rows("gateway.md", "Errors")}
    assert listed | {("501", "invalid_http")} == raised


async def test_status(front):
    def keys(status):
        model = status["models"]["big"]
        return [set(part) for part in (status, status["config"], model, model["replicas"][0])]

    example = json.loads(section("gateway.md", "Status").split("```")[1].removeprefix("json"))
    assert keys(example) == keys((await front.ask("/spectre/status")).json)


def test_config_keys_and_their_defaults():
    top, model = ({row[0]: row[1] for row in rows("config.md", t)} for t in ("Keys", "Of a model"))
    nested = {"tls": schema.keys(schema.Tls), "limits": schema.keys(schema.Limits)}
    nested["shutdown"] = schema.keys(schema.Shutdown)
    names = {f"{parent}.{key}" for parent, keys in nested.items() for key in keys}
    assert set(top) == names | set(schema.keys(schema.Config)) - set(nested)
    model |= {row[0]: row[1] for row in rows("config.md", "Of a drafter")}
    compression = {key: model.pop(f"compression.{key}") for key in schema.keys(schema.Compression)}
    model["compression"] = {key: value for key, value in compression.items() if value}
    assert set(model) == set(schema.keys(schema.Model))

    def load(settings):
        return loader.load(Path("spectre.yaml"), lambda _: json.dumps(settings).encode())

    stated = {"models": {"m": {k: v for k, v in model.items() if v} | {"urls": 1}}}
    for name, default in top.items():
        parent, _, key = name.rpartition(".")
        if default not in ("", "required"):
            (stated.setdefault(parent, {}) if parent else stated)[key] = default
    assert len(stated["limits"]) == len(schema.keys(schema.Limits))
    assert load(stated) == load({"models": {"m": {"urls": 1}}})
