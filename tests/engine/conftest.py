"""Engines that several modules share. Each takes about 2 GB."""

import itertools

import pytest

from tests.engine.servers import AS_A_TAIL, PLUGIN, SMALL, Engine, Gateway, Vllm

FEATURES = (
    *("--enable-custom-logit-processor", "--enable-metrics", "--enable-cache-report"),
    *("--tool-call-parser", "qwen25", "--chunked-prefill-size", "128", "--enable-response-store"),
    *("--context-length", "2048"),
)


VLLM_FEATURES = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--async-scheduling"),
    *("--long-prefill-token-threshold", 128, "--block-size", 32),
)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("engine", "vllm_target"):
            item.add_marker(pytest.mark.engine)
        if item.path.parent.name == "vllm_target" or "_vllm_pair" in item.fixturenames:
            item.add_marker(pytest.mark.vllm)


@pytest.fixture(scope="session")
def new_log(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("logs"), itertools.count()
    return lambda name: folder / f"{next(numbers)}-{name}.log"


@pytest.fixture(scope="session")
def _pair(new_log):
    with (
        Engine(SMALL, *FEATURES, *PLUGIN, log=new_log("target")) as target,
        Engine(SMALL, *FEATURES, *AS_A_TAIL, log=new_log("stock")) as stock,
    ):
        yield target.wait(), stock.wait()


@pytest.fixture(scope="session")
def target(_pair):
    """SmolLM2-135M in float32, with the plugin."""
    return _pair[0]


@pytest.fixture(scope="session")
def stock(_pair):
    """The same without the plugin: the reference for every answer, and a tail."""
    return _pair[1]


@pytest.fixture(scope="session")
def _vllm_pair(new_log):
    with (
        Vllm(SMALL, *VLLM_FEATURES, log=new_log("vllm-target"), plugin=True) as target,
        Vllm(SMALL, *VLLM_FEATURES, log=new_log("vllm-stock")) as stock,
    ):
        yield target.wait(), stock.wait()


@pytest.fixture(scope="session")
def vllm_target(_vllm_pair):
    """The same model on vLLM, with the plugin."""
    return _vllm_pair[0]


@pytest.fixture(scope="session")
def vllm_stock(_vllm_pair):
    """vLLM with no speculation: the reference for that target's answers."""
    return _vllm_pair[1]


@pytest.fixture(scope="module", params=["sglang", pytest.param("vllm", marks=pytest.mark.vllm)])
def each_pair(request):
    """The target and the stock engine, for the tests that both plugins have to pass."""
    return request.getfixturevalue({"sglang": "_pair", "vllm": "_vllm_pair"}[request.param])


@pytest.fixture
def patient(target):
    """For a test that needs a real tail's drafts: the target waits until they have come."""
    with target.patience.for_all():
        yield


@pytest.fixture(scope="module")
def gateway(target, stock, new_log):
    """Forced to draft: with a drafter as slow as its target, `auto` would rightly stop."""
    with Gateway(target.url, stock.url, mode="ordinary", log=new_log("gateway")) as gateway:
        yield gateway.wait_for_drafts()
