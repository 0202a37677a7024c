import pytest

from spectre.gateway.config import loader
from spectre.gateway.config.schema import ConfigError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "spectre.yaml"


@pytest.fixture
def load(file):
    def load(content):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return loader.load(file)

    return load


@pytest.fixture
def refusal(load, file):
    """The error for a config, from its line number on."""

    def refusal(content):
        with pytest.raises(ConfigError) as caught:
            load(content)
        return str(caught.value).removeprefix(f"{file}:")

    return refusal
