"""The JSON Schema and the example configs agree with the loader."""

import json
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from spectre.gateway.cli import main
from spectre.gateway.config import json_schema
from spectre.gateway.config.schema import ConfigError

ROOT = Path(__file__).parents[2]
TEXT = files("spectre.gateway").joinpath("config.schema.json").read_text()
SCHEMA = json.loads(TEXT)
TOP = SCHEMA["properties"]
MODEL = TOP["models"]["additionalProperties"]["properties"]
valid = Draft7Validator(SCHEMA).is_valid


def config(place, value):
    settings = {"models": {"m": {"urls": 1}, "n": {"urls": 2}}}
    *parents, key = place.replace("model.", "models.m.").split(".")
    section = settings
    for parent in parents:
        section = section.setdefault(parent, {})
    section[key] = value
    return settings


def test_the_file_is_current():
    Draft7Validator.check_schema(SCHEMA)
    assert json_schema.render() + "\n" == TEXT, json_schema.__doc__


def test_the_schemas_defaults_are_the_loaders(load):
    sections = {"": TOP, "model.": MODEL}
    sections |= {f"{name}.": TOP[name]["properties"] for name in ("limits", "shutdown")}
    sections["model.compression."] = MODEL["compression"]["properties"]
    defaults = {
        prefix + key: rule["default"]
        for prefix, rules in sections.items()
        for key, rule in rules.items()
        if "default" in rule
    }
    assert len(defaults) == 16
    bare = load(json.dumps(config("model.urls", 1)))
    for place, value in defaults.items():
        assert load(json.dumps(config(place, value))) == bare, place


VALUES = {  # place: (accepted, refused)
    "listen": (
        [80, "80", "0.0.0.0:80", "[::]:80", "http://a:80/", "${PORT}"],
        [0, "a", [80], None],
    ),
    "default": (["n"], [["n"], "", None]),
    "client_keys": (["k", ["k", 12], "${PORT}"], [[], None, "Bearer k", ["k", "k"], {"k": 1}]),
    "open_routes": (["/flush_cache", ["a/b/"], [], None], ["/verify_tokens", "/a b", "*"]),
    "tls": ([], [{"cert_file": "a"}, True]),
    "limits": ([{}, None], [{"bodies": 2048}, 5]),
    "limits.body": ([2048, "2048", "1.5 MiB", "64mb", "4k"], [64, "lots", "1TB", -1]),
    "limits.requests": ([1, "10_000", "${PORT}"], [0, 1.5, "many"]),
    "shutdown.drain": ([0, 1.5, "250ms", "10 min", "1H"], [-1, "soon", "1d"]),
    "models": ([{"1.10": {"urls": 1}}], [{}, None, [], {"m": None}, {"m": {"url": 1}}]),
    "model.urls": (
        [1, "a", "a:1", ["https://a/v1/", "http://[::1]:1"], "http://a:${PORT}"],
        [[], None, 70000, "ftp://a", "http://a b", "http://me:pw@a", [[1]], [1, 1]],
    ),
    "model.drafters": (["n", ["n"], [], None], [{"n": 1}, ["n", "n"]]),
    "model.mode": (["auto", "Parallel", "hybrid"], ["fast", False, 1]),
    "model.speculate": ([0, 0.5, 1, "10%", "0.1", True, "off"], [2, -0.1, "half", [1]]),
    "model.shadow": ([0, False, "0%"], [2, -0.1, "some", [1]]),
    "model.engine": (["vLLM", "llama.cpp", "openai"], ["llamacpp", "llamaxcpp", 1]),
    "model.tokenizer": (["org/model", "tiktoken:o200k_base"], ["", None, ["a"]]),
    "model.window": ([32, "4_096"], [8, "long", 1.5]),
    "model.lend": ([True, False, "Drain", "off"], ["never", 1]),
    "model.max_slowdown": ([0, 0.05, "5%", "100%"], [1, 10, "off", False, -0.1]),
    "model.draft_steps": ([1, "20"], [0, "often"]),
    "model.compression": (
        [None, {}, {"method": "llmlingua", "model": "org/model", "keep": "25%"}, {"keep": 1}],
        ["query", {"method": "zip"}, {"keep": 0}, {"keep": 2}, {"ratio": 0.5}],
    ),
    "model.lookup": ([True, "off", "Tenant"], ["all", 1]),
    "model.draft_length": ([1, "4"], [0, "long"]),
    "model.key": (["sk-1", 123], ["a b", "", None]),
    "model": ([], [{}]),
}


@pytest.mark.parametrize("place", VALUES)
def test_the_schema_and_the_loader_take_and_refuse_the_same_values(load, monkeypatch, place):
    monkeypatch.setenv("PORT", "80")
    accepted, refused = VALUES[place]
    for value in accepted:
        assert valid(config(place, value)), value
        load(json.dumps(config(place, value)))
    for value in refused:
        assert not valid(config(place, value)), value
        with pytest.raises(ConfigError):
            load(json.dumps(config(place, value)))


@pytest.mark.parametrize("example", sorted(ROOT.glob("configs/*.yaml")), ids=lambda p: p.name)
def test_an_example_passes_the_schema_and_spectre_check(example, monkeypatch, capsys):
    for name in ("CLIENT_KEY", "ENGINE_KEY"):
        monkeypatch.setenv(name, "hunter2")
    text = example.read_text()
    assert valid(yaml.safe_load(text))
    assert (example.parent / text.partition("$schema=")[2].split()[0]).is_file()
    assert main(["check", "--config", str(example), "--offline"]) == 0
    printed = capsys.readouterr().out
    role = "in shadow mode, with 5% of answers" if example.stem == "shadow" else "with drafts from"
    assert role in printed and "hunter2" not in printed
