"""Tests for the environment of `make test-lowest` alone: the base package at its lower bounds."""

import json
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from packaging.requirements import Requirement
from packaging.version import Version
from tokenizers import Tokenizer

from spectre.gateway.vocabulary.load import load_vocabulary
from tests.vocabulary.conftest import HUB
from tests.vocabulary.doubles import Routes, encode

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("line", PROJECT["dependencies"])
def test_a_dependency_is_at_its_lower_bound(line):
    requirement = Requirement(line)
    [bound] = [Version(each.version) for each in requirement.specifier if each.operator == ">="]
    assert Version(version(requirement.name)).release[: len(bound.release)] == bound.release


async def test_a_tokenizer_file_in_todays_format_is_read(tmp_path):
    """Since 0.20, `tokenizers` writes each merge as a pair, which older releases cannot read."""
    older = hf_hub_download(HUB["smol"], "tokenizer.json")
    content = json.loads(Path(older).read_text())
    content["model"]["merges"] = [merge.split(" ") for merge in content["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    reference, text = Tokenizer.from_file(older), "The harbour's lighthouse, 1874."
    vocabulary = await load_vocabulary(str(tmp_path), Routes(reference))
    assert await vocabulary.encode(text) == encode(reference, text)
