"""The deployment files against the code and each other. validators.py needs outside tools."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from spectre.gateway.config import loader, values
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.runtime.metrics import DraftMetrics
from tests.deploy import shipped
from tests.deploy.shipped import (
    CHART,
    COMPOSE,
    CONFIGS,
    KUBERNETES,
    LAYOUTS,
    ROOT,
    by_kind,
    flag,
    named,
    read,
)

DOCKERFILE = (ROOT / "Dockerfile").read_text()
CONFIG_IN_IMAGE = Path(re.search(r'"--config", "(.*?)"', DOCKERFILE)[1])
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SCRAPE_LABELS = {"namespace", "job", "instance"}


@pytest.fixture(scope="module")
def labels_by_series():
    registry = Metrics().registry
    DraftMetrics(registry)
    ends = {"counter": ["_total"], "gauge": [""], "histogram": ["_sum", "_count", "_bucket"]}
    return {
        metric._name + end: {*metric._labelnames, *["le"] * (end == "_bucket")}
        for metric in registry._collector_to_names
        for end in ends[metric._type]
    }


def test_queries_name_only_metrics_and_labels_that_exist(labels_by_series):
    queries = [(expression, "") for expression in shipped.alerts().values()]
    queries += [(query["expr"], query["legendFormat"]) for query in shipped.dashboard_queries()]
    for expression, legend in queries:
        selectors = re.findall(r"(spectre_\w+)(?:\{(.*?)\})?", expression)
        assert selectors, expression
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression))))
        grouped |= set(re.findall(r"{{(\w+)}}", legend))
        for name, matchers in selectors:
            used = grouped | set(re.findall(r'(\w+)[=!]~?=?"', matchers))
            assert used - SCRAPE_LABELS <= labels_by_series[name], expression


def test_every_alert_has_a_case_that_fires():
    cases = read(Path(__file__).with_name("alert_cases.yaml"))["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == set(shipped.alerts())


def test_images_have_the_projects_versions():
    sglang = PROJECT["project"]["optional-dependencies"]["sglang"][0].partition("==")[2]
    text = DOCKERFILE + "".join(path.read_text() for path in CONFIGS.rglob("*.yaml"))
    assert set(re.findall(r"lmsysorg/sglang:(\S+)", text)) == {f"v{sglang}"}
    assert set(re.findall(r"newTag: ([\w.]+)", text)) == {PROJECT["project"]["version"]}
    assert read(CHART / "Chart.yaml")["appVersion"] == PROJECT["project"]["version"]
    [vllm] = re.findall(r"vllm==([\w.]+)", (ROOT / "Makefile").read_text())
    assert re.findall(r"vllm/vllm-openai:(\S+)", text) == [f"v{vllm}"]


def test_the_default_stage_is_the_gateway():
    assert re.findall(r"^FROM .* AS (.*)", DOCKERFILE, re.M)[-1] == "gateway"


@pytest.mark.parametrize("stage", ["target", "target-vllm"])
def test_an_engines_stage_installs_only_this_package(stage):
    body = re.search(rf" AS {stage}\n(.*?)\n\n", DOCKERFILE, re.S)[1]
    [install] = re.findall(r"pip install (.*) \\", body)
    assert install == "--no-cache-dir --no-index --no-deps /wheel/*.whl"
    subprocess.run([sys.executable, "-c", re.search(r'python3 -c "(.*)"', body)[1]], check=True)


def test_the_build_gets_every_source_folder():
    folders = set(PROJECT["tool"]["setuptools"]["package-dir"].values())
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M)
    copied = {name for line in lines for name in line.split()}
    allowed = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert folders < copied == allowed


def engines_of(config):
    """By served name: the host and port that the gateway is told."""
    addresses = {name: model.urls[0].address for name, model in config.models.items()}
    return {name: (address.host, address.port) for name, address in addresses.items()}


@pytest.mark.parametrize("profile", ["gpu", "cpu"])
def test_compose_runs_the_engines_that_its_config_names(profile):
    config = loader.load(COMPOSE.parent / "gateway" / CONFIG_IN_IMAGE.name)
    services = read(COMPOSE)["services"]
    engines = [each for each in services.values() if each.get("profiles") == [profile]]
    assert engines_of(config) == {
        flag(engine["command"], "served-model-name"): (
            engine["networks"]["default"]["aliases"][0],
            int(flag(engine["entrypoint"], "port")),
        )
        for engine in engines
    }
    with_plugin = [e for e in engines if "SPECTRE_TARGET=1" in e["environment"]]
    targets = [name for name, model in config.models.items() if model.is_target]
    assert [flag(each["command"], "served-model-name") for each in with_plugin] == targets


def test_compose_reaches_the_gateway_and_lets_it_drain():
    config = loader.load(COMPOSE.parent / "gateway" / CONFIG_IN_IMAGE.name)
    services = read(COMPOSE)["services"]
    gateway, port = services["gateway"], config.listen.port
    assert gateway["volumes"] == [f"./gateway:{CONFIG_IN_IMAGE.parent}:ro"]
    assert config.listen.host == "0.0.0.0" and gateway["ports"][0].endswith(f":{port}")
    assert f"C('127.0.0.1', {port})" in DOCKERFILE
    [scrape] = read(COMPOSE.with_name("prometheus.yaml"))["scrape_configs"]
    assert scrape["static_configs"] == [{"targets": [f"gateway:{port}"]}]
    grace = values.seconds(gateway["stop_grace_period"])
    assert grace > config.shutdown.delay + config.shutdown.drain
    for service in services.values():
        assert all(each.startswith("127.0.0.1:") for each in service.get("ports", ()))
        for source in re.findall(r"^(\..*?):", "\n".join(service["volumes"]), re.M):
            assert (COMPOSE.parent / source).exists()


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """A layout's pod, its gateway container, and the config as loaded from that one's mounts."""
    folder = KUBERNETES / request.param
    pod = by_kind(folder / "gateway.yaml")["Deployment"]["spec"]["template"]
    container = named(pod["spec"]["containers"], "gateway")
    mounts = {mount["name"]: Path(mount["mountPath"]) for mount in container["volumeMounts"]}
    [generated] = read(folder / "kustomization.yaml")["configMapGenerator"]
    files = {mounts["config"] / name: (folder / name).read_bytes() for name in generated["files"]}
    files |= {mounts["keys"] / key: b"hunter2" for key in shipped.secret_keys()}
    assert generated["options"]["disableNameSuffixHash"]
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    return pod, container, loader.load(CONFIG_IN_IMAGE, files.__getitem__)


def engine_pods():
    for role in ("target", "tail"):
        found = by_kind(KUBERNETES / f"engines/{role}.yaml")
        spec = found["Deployment"]["spec"]["template"]["spec"]
        yield found["Service"], spec, named(spec["containers"], "engine")


def test_a_pod_is_probed_and_scraped_where_its_config_listens(layout):
    pod, container, config = layout
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"http": config.listen.port, "status": config.status_listen.port}
    assert config.listen.host == config.status_listen.host == "0.0.0.0"
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(ports["status"])
    monitor = read(KUBERNETES / "monitoring/pod-monitor.yaml")["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == "status"


def test_a_layouts_config_names_single_engines(layout):
    _, _, config = layout
    wanted = engines_of(config)
    for service, _, engine in engine_pods():
        host, port = wanted.pop(flag(engine["args"], "served-model-name"))
        assert host in (service["metadata"]["name"], "127.0.0.1")
        assert port == int(flag(engine["args"], "port"))
        assert service["spec"]["clusterIP"] == "None"
    assert not wanted


def test_grace_periods_cover_the_drain(layout):
    pod, _, config = layout
    delay, drain = config.shutdown.delay, config.shutdown.drain
    assert pod["spec"]["terminationGracePeriodSeconds"] > delay + drain
    for _, spec, engine in engine_pods():
        _, sleep = engine["lifecycle"]["preStop"]["exec"]["command"]
        assert delay < int(sleep) < spec["terminationGracePeriodSeconds"] - drain
