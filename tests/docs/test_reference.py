"""The manual's tables against the code, mostly through the lists that tests/surface holds it to."""

import ast
import json
from collections import defaultdict
from pathlib import Path
from typing import get_args

import pytest

from spectre.gateway.config import loader
from spectre.gateway.proxy.routes import GENERATION
from spectre.gateway.shadow import limits
from spectre.gateway.speculation import reasons
from tests.docs.manual import PAGES, ROOT, page, quoted, rows, section, table


def released(kind):
    return (ROOT / "tests/surface/released" / f"{kind}.txt").read_text().splitlines()


def released_fields(kind, prefix=""):
    """Each field's path, as a list of names."""
    paths = [line.split()[0].split(".") for line in released(kind) if line.startswith(prefix)]
    return [path for path in paths if path[-1] != "*"]


def syntax_nodes(folder):
    """For what the code keeps no list of."""
    for path in (ROOT / folder).rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def constant_arguments(folder, function, count):
    """The first `count` arguments of each call of a function, where they are constants."""
    for node in syntax_nodes(folder):
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == function:
            values = [each.value for each in node.args[:count] if isinstance(each, ast.Constant)]
            if len(values) == count:
                yield tuple(values)


def test_the_flags_of_serve():
    """The other commands' flags are documented by --help."""
    flags = {line.split()[-1] for line in released("flags") if line.startswith("spectre serve --")}
    assert {row.split()[0] for row in table("gateway.md", "Flags")} == flags - {"--help"}


def test_routes():
    cases = [each for each in syntax_nodes("gateway/server") if isinstance(each, ast.MatchValue)]
    values = {str(getattr(case.value, "value", "")) for case in cases}
    assert set(table("gateway.md", "Routes")) == {v for v in values if v.startswith("/spectre/")}
    drafted = quoted(section("gateway.md", "Routes that get drafts"))
    assert [name for name in drafted if name.startswith("/")] == [*GENERATION]


def test_errors():
    listed = {(int(status), code.strip("`")) for status, code, _ in rows("gateway.md", "Errors")}
    assert listed | {(501, "invalid_http")} == set(constant_arguments("gateway", "GatewayError", 2))


def test_config_keys_and_their_values():
    keys = {line for line in released("config") if " = " not in line}
    groups = {key.rpartition(".")[0] for key in keys} - {"models"}
    model = table("config.md", "Of a model") | table("config.md", "Of a drafter")
    assert {*table("config.md", "Keys"), *(f"models.*.{key}" for key in model)} == keys - groups
    values = {json.loads(line.split(" = ")[1]) for line in released("config") if " = " in line}
    assert values - {True, False} <= set(quoted(page("config.md")))


def test_config_defaults():
    def stated(*titles):
        settings = defaultdict(dict)
        for title in titles:
            for name, default in table("config.md", title).items():
                group, _, key = name.rpartition(".")
                if default not in ("", "required"):
                    (settings[group] if group else settings)[key] = default
        return settings

    def load(settings, model):
        text = json.dumps(settings | {"models": {"m": model | {"urls": 1}}})
        return loader.load(Path("spectre.yaml"), lambda _: text.encode())

    top = stated("Keys")
    assert len(top["limits"]) == sum(key.startswith("limits.") for key in released("config"))
    assert load(top, stated("Of a model", "Of a drafter")) == load({}, {})


def test_metrics_and_their_labels():
    served = {
        name + "_total" * (kind == "counter"): ", ".join(labels)
        for kind, name, *labels in map(str.split, released("metrics"))
    }
    for (name,) in constant_arguments("engine_patches", "Counter", 1):
        served[name.removesuffix("_total") + "_total"] = ""
    assert table("monitoring.md", "Metrics") == served
    named = {name for path in PAGES for name in quoted(path.read_text())}
    assert {name for name in named if name.startswith("spectre_")} == set(served)


def test_alerts():
    assert set(table("monitoring.md", "Alerts")) == set(released("alerts"))


def test_status_fields():
    fields = defaultdict(set)
    for *parents, name in released_fields("status"):
        parent = {"": "top level", "*": "models.*"}.get(parents[-1], parents[-1])
        fields[parent].add(name)
    listed = rows("monitoring.md", "Status")
    assert {parent.strip("`"): set(quoted(names)) for parent, names in listed} == fields


@pytest.mark.parametrize(
    ("name", "title", "reason"),
    [
        ("monitoring.md", "Sequences without drafts", reasons.Reason),
        ("tools.md", "Skipped answers", limits.Reason),
    ],
)
def test_reasons(name, title, reason):
    assert list(table(name, title)) == list(get_args(reason))


@pytest.mark.parametrize(
    ("prefix", "title"), [("bench", "The JSON file"), ("profile", "The profile")]
)
def test_file_formats(prefix, title):
    fields = {path[-1] for path in released_fields("formats", prefix)}
    assert fields <= set(quoted(section("tools.md", title)))


def test_protocol_fields():
    text = page("protocol.md")
    for *_, name in released_fields("wire"):
        assert f"`{name}`" in text or f'"{name}"' in text


def test_python_names():
    for line in released("python"):
        assert line.partition("(")[0].rpartition(".")[2] + "(" in page("compression.md")
