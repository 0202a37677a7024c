"""Tiny models, a stock engine as their reference, and a way to start one with the plugin."""

import functools

import pytest

from tests.engine.miniature import models, sabotage, sessions, traffic
from tests.engine.servers import PLUGIN, Engine

LIMITS = ("--context-length", traffic.CONTEXT, "--max-running-requests", 128, "--enable-metrics")
# Too small for the traffic, and admitted to boldly, so that requests are retracted.
CRAMPED = ("--max-total-tokens", traffic.POOL, "--schedule-conservativeness", 0.05)


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def lora_flags(llama):
    return "--enable-lora", "--lora-paths", f"adapter={llama / 'adapter'}"


@pytest.fixture(scope="package")
def reference(llama, lora_flags, new_log):
    """Not waited for, so that it starts beside the first engine."""
    flags = *LIMITS, *lora_flags, "--max-total-tokens", 32768
    with Engine(llama / "model", *flags, log=new_log("reference")) as engine:
        yield engine


@pytest.fixture(scope="package")
def start(llama, reference, new_log, tmp_path_factory):
    sabotaged = sabotage.environment(tmp_path_factory.mktemp("plugin"))

    def start(*flags, env=None):
        flags = *PLUGIN, *LIMITS, *CRAMPED, sessions.FLAG, "--chunked-prefill-size", 64, *flags
        env = sabotaged | (env or {})
        return Engine(llama / "model", *flags, log=new_log("tiny"), env=env)

    return start


@pytest.fixture(scope="module")
def known(engine, reference):
    return _known(reference)


@functools.cache
def _known(reference):
    return traffic.Known(reference, traffic.mixed(128))
