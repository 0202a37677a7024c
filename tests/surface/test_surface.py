"""Everything that a release has offered is still there. released/*.txt list it, a name to a line.

A new name fails too, until it is added to its list: from then on it is a promise.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import msgspec.inspect
import pytest

from spectre.engine_patches import draft_protocol, protocol
from spectre.gateway import cli
from spectre.gateway.runtime.manager import SpeculationManager
from spectre.gateway.server import app
from spectre.gateway.shadow.tokens import Sample
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.tools.bench.report import Report
from tests.proxy.scripted import until

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")


def check(kind, offered):
    released = set((RELEASED / f"{kind}.txt").read_text().splitlines())
    offered = set(offered)
    assert not released - offered, "a release offered these, and they are gone"
    assert not offered - released, f"these are new: add them to released/{kind}.txt"


@pytest.fixture
async def front(serve, lookalikes, monkeypatch):
    """With a target that gets drafts, one in shadow mode, and their tail."""
    monkeypatch.setattr(app, "SpeculationManager", SpeculationManager)
    target = await lookalikes(plugin=True, model_path="")
    tail = await lookalikes(model_path="")
    models = {
        "drafted": {"urls": target.url, "drafters": "tail"},
        "shadowed": {"urls": target.url, "drafters": "tail", "shadow": 1},
        "tail": {"urls": tail.url},
    }
    return await serve(models=models)


def test_flags(capsys):
    def flags(*command):
        with pytest.raises(SystemExit):
            cli.main([*command, "--help"])
        for line in re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE):
            for flag in re.findall(r"(?:^|, )(-[\w-]+)", line):
                yield " ".join(["spectre", *command, flag])

    check("flags", [*flags(), *(flag for command in cli.COMMANDS for flag in flags(command))])


def test_config_keys():
    """tests/config holds the schema to what the loader takes."""
    schema = json.loads((ROOT / "gateway/config.schema.json").read_text())

    def keys(node, path):
        if "$ref" in node:
            yield from keys(schema["definitions"][node["$ref"].rpartition("/")[2]], path)
        for part in (*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from keys(part, path)
        for name, child in node.get("properties", {}).items():
            yield path + name
            yield from keys(child, f"{path}{name}.")
        if isinstance(child := node.get("additionalProperties"), dict):
            yield from keys(child, f"{path}*.")
        for value in node.get("enum", ()):
            yield f"{path.removesuffix('.')} = {json.dumps(value)}"

    check("config", keys(schema, ""))


async def test_metrics(front):
    collectors = front.gateway.metrics.registry._collector_to_names
    check("metrics", (" ".join([each._type, each._name, *each._labelnames]) for each in collectors))


def test_alerts():
    rules = (ROOT / "configs/prometheus/alerts.yaml").read_text()
    check("alerts", re.findall(r"- alert: (\w+)", rules))


@pytest.mark.parametrize("route", ["", "live", "ready", "metrics", "status"])
async def test_routes(front, route):
    assert (await front.ask(f"/spectre/{route}")).status == 200


async def test_status_fields(front):
    def fields(value, path):
        if isinstance(value, list):
            for item in value:
                yield from fields(item, f"{path}[]")
        elif isinstance(value, dict):
            for name, item in value.items():
                child = f"{path}.{'*' if path == '.models' else name}"
                yield child
                yield from fields(item, child)

    async def status():
        return (await front.ask("/spectre/status")).json

    async def probed():
        models = (await status())["models"]
        return models["drafted"]["replicas"][0]["speculation"]["drafting"]

    await until(probed)
    [candidate] = front.gateway.shadows.models["shadowed"].candidates.values()
    candidate.replay.stats.add(Sample([1], [2, 3], None, 0), 1)  # so that it has a group
    check("status", fields(await status(), ""))


def encoded_fields(shape, path):
    """By their encoded names, so that the classes can be renamed."""
    match shape:
        case msgspec.inspect.StructType() | msgspec.inspect.DataclassType():
            if tag := getattr(shape, "tag", None):
                path = f"{path}({shape.tag_field}={tag})"
            for field in shape.fields:
                child = f"{path}.{field.encode_name}"
                yield f"{child} required" if field.required else child
                yield from encoded_fields(field.type, child)
        case msgspec.inspect.UnionType():
            for member in shape.types:
                yield from encoded_fields(member, path)
        case msgspec.inspect.CollectionType():
            yield from encoded_fields(shape.item_type, f"{path}[]")
        case msgspec.inspect.DictType():
            yield from encoded_fields(shape.value_type, f"{path}.*")


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        (
            "wire",
            {
                "from_gateway": protocol.FromGateway,
                "from_engine": protocol.FromEngine,
                "one_shot": protocol.OneShot,
                "one_shot_result": protocol.OneShotResult,
                "draft_call": draft_protocol.Call,
                "draft_reply": draft_protocol.Reply,
            },
        ),
        ("formats", {"profile": Profile, "bench": Report}),
    ],
)
def test_encoded_fields(kind, types):
    shapes = {name: msgspec.inspect.type_info(each) for name, each in types.items()}
    check(kind, (line for name, shape in shapes.items() for line in encoded_fields(shape, name)))


def test_python_names():
    def signature(line):
        module, _, name = line.partition("(")[0].rpartition(".")
        found = inspect.signature(getattr(importlib.import_module(module), name))
        bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
        return f"{module}.{name}{inspect.Signature(bare)}"

    check("python", map(signature, (RELEASED / "python.txt").read_text().splitlines()))
