"""The tiny Llama on vLLM: a stock reference, and a way to start a server with the plugin."""

import pytest

from tests.engine.miniature import models, sabotage
from tests.engine.servers import Vllm
from tests.engine.vllm_target import traffic

LIMITS = ("--max-model-len", traffic.CONTEXT, "--block-size", 32, "--max-num-seqs", 16)
PARSERS = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    *("--reasoning-parser", "qwen3", "--structured-outputs-config.enable_in_reasoning", "true"),
)


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    folder, tokenizer = models.save_llama(tmp_path_factory.mktemp("llama")), models.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])  # which the reasoning parser needs
    tokenizer.save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="package")
def features(llama):
    adapter = "--enable-lora", "--lora-modules", f"adapter={llama / 'adapter'}"
    return *adapter, *PARSERS, "--enable-scale-out"


@pytest.fixture(scope="package")
def reference(llama, features, new_log):
    """Not waited for, so that it starts beside the first engine."""
    with Vllm(llama / "model", *LIMITS, *features, log=new_log("vllm-reference")) as engine:
        yield engine


@pytest.fixture(scope="package")
def known(reference):
    return traffic.Known(reference, traffic.mixed())


@pytest.fixture(scope="package")
def start(llama, reference, new_log, tmp_path_factory):
    """As on a GPU, unless the flags say otherwise: async scheduling, and padded steps."""

    def start(*flags, model=llama / "model", padded=True, env=None):
        folder = tmp_path_factory.mktemp("plugin")
        env = sabotage.environment(folder) | {sabotage.LAGS: str(folder / "lags")} | (env or {})
        env |= {sabotage.CAPTURED_WIDTHS: "1"} if padded else {}
        flags = *LIMITS, "--async-scheduling", "--long-prefill-token-threshold", 32, *flags
        engine = Vllm(model, *flags, log=new_log("vllm-tiny"), env=env, plugin=True)
        engine.lags = folder / "lags"
        return engine

    return start
