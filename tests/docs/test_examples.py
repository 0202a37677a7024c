"""The manual's examples work."""

from pathlib import Path

from spectre.gateway.config import loader
from spectre.gateway.engines.sglang_settings import hazards
from tests.docs.manual import examples


def test_the_compression_example_runs():
    [code] = examples("python")
    exec(code, names := {})
    assert list(names["ids"][-2:]) == [2, 3]


def test_the_config_example_loads():
    [text] = examples("yaml")
    assert loader.load(Path("spectre.yaml"), lambda _: text.encode()).models


def test_no_advised_tail_has_a_hazard():
    lines = "".join(examples("sh")).splitlines()
    commands = [line.split() for line in lines if "sglang serve" in line and "priority" in line]
    assert commands
    for command in commands:
        settings = {word.strip("-").partition("=")[0].replace("-", "_"): True for word in command}
        assert settings["enable_priority_scheduling"] and not list(hazards(settings))
